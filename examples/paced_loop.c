/* The pendulum's model in a 500 Hz loop on Linux. It reads an angle that drifts out of the training data,
 * and drives the force only while the prediction can be trusted. README.md has the commands to build it. */
#define _POSIX_C_SOURCE 200112L

#include <math.h>
#include <stdio.h>
#include <time.h>

#include "pendulum.h"

#define TICKS 500
#define PERIOD_NS 2000000L
#define NS_PER_SECOND 1000000000L
#define SAFE_FORCE 0.0f

static pendulum_workspace work;

/* Stand-ins for your sensor and your drive. */
static float read_angle(int tick) { return 2.0f * (float)tick / TICKS; }

static void drive(int tick, float force, float std, int status)
{
    if (tick % 50 == 0) {
        printf("angle %.2f  force %5.2f  std %.2f  status %d\n", (double)read_angle(tick), (double)force, (double)std,
               status);
    }
}

/* An absolute deadline keeps the time spent working from adding to the period. */
static void wait_for_next_tick(struct timespec *deadline)
{
    deadline->tv_nsec += PERIOD_NS;
    deadline->tv_sec += deadline->tv_nsec / NS_PER_SECOND;
    deadline->tv_nsec %= NS_PER_SECOND;
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, deadline, NULL);
}

int main(void)
{
    struct timespec deadline;

    if (pendulum_selftest(&work) != 0) {
        fputs("The model fails its self-test with this compiler and these flags.\n", stderr);
        return 1;
    }
    clock_gettime(CLOCK_MONOTONIC, &deadline);
    for (int tick = 0; tick < TICKS; tick++) {
        const float x[PENDULUM_INPUTS] = {read_angle(tick), 0.0f, 0.0f}; /* angle, speed, force */
        float mean[PENDULUM_OUTPUTS], variance[PENDULUM_OUTPUTS];
        const int status = pendulum_predict(x, mean, variance, &work);

        /* Push against the acceleration that the model expects with the drive off. */
        drive(tick, status == 0 ? -mean[0] : SAFE_FORCE, sqrtf(variance[0]), status);
        wait_for_next_tick(&deadline);
    }
    return 0;
}
