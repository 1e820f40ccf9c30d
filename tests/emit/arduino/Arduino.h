/* A stand-in for an Arduino core: what the sketches call, and the macros that are known to clash with libraries. */
#pragma once
#include <math.h>
#include <stdint.h>
#include <stdlib.h>

#define HIGH 1
#define LOW 0
#define INPUT 0
#define OUTPUT 1
#define PI 3.14159265
#define B0 0
#define B1 1
#define F(text) text
#define min(a, b) ((a) < (b) ? (a) : (b))
#define max(a, b) ((a) > (b) ? (a) : (b))
#define abs(x) ((x) > 0 ? (x) : -(x))
#define sq(x) ((x) * (x))
#define bit(b) (1ul << (b))

struct SerialPort {
    void begin(unsigned long baud);
    explicit operator bool() const { return true; }
    int read();
    void write(uint8_t byte);
    void flush();
    void print(const char *text);
    void print(double value, int digits);
    template <class... Arguments> void println(Arguments... arguments) { print(arguments...), print("\n"); }
};
extern SerialPort Serial;

unsigned long micros();
void delay(unsigned long milliseconds);
void setup();
void loop();
