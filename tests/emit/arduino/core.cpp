// Runs a sketch on this machine, with Serial on standard input and output, until it first calls delay.
#include <fcntl.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "Arduino.h"

SerialPort Serial;

void SerialPort::begin(unsigned long) { fcntl(STDIN_FILENO, F_SETFL, O_NONBLOCK); }
void SerialPort::write(uint8_t byte) { putchar(byte); }
void SerialPort::flush() { fflush(stdout); }
void SerialPort::print(const char *text) { fputs(text, stdout); }
void SerialPort::print(double value, int digits) { printf("%.*f", digits, value); }

int SerialPort::read() {
    uint8_t byte;
    return ::read(STDIN_FILENO, &byte, 1) == 1 ? byte : -1;
}

unsigned long micros() { return clock(); }
void delay(unsigned long) { exit(0); }

int main() {
    setup();
    for (;;) loop();
}
