/* A recurrent observer in a control loop. The controller damps the pendulum with the observer's estimate of its speed,
 * and turns the drive off whenever the status says not to trust that estimate. README.md has the commands to build it. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "observer.h"

#define PERIOD 0.05f /* s */
#define DAMPING 1.0f /* N per rad/s */
#define SAFE_FORCE 0.0f

static observer_workspace work;
static observer_state state; /* All zeros is a fresh state. */

/* Call this once in every period, even while falling back, so that the state keeps up with the pendulum. */
static int control(float measured_angle, float push, float *force, float *speed)
{
    const float x[OBSERVER_INPUTS] = {measured_angle, *force};
    float variance[OBSERVER_OUTPUTS];
    const int status = observer_step(x, speed, variance, &state, &work);

    *force = status == 0 ? push - DAMPING * *speed : SAFE_FORCE;
    return status;
}

/* The rest stands in for your robot. `fault` is added to the encoder's reading. */
static void simulate(const char *condition, int ticks, float fault)
{
    static float angle, speed, force;
    float squared_errors = 0.0f;
    int fallbacks = 0, statuses = 0;

    for (int tick = 0; tick < ticks; tick++) {
        const float noise = 0.06f * ((float)rand() / (float)RAND_MAX - 0.5f);
        const float push = tick % 20 < 10 ? 1.5f : -1.5f;
        float estimate;

        speed += PERIOD * (force * cosf(angle) - 9.81f * sinf(angle) - 1.5f * speed);
        angle += PERIOD * speed;
        const int status = control(angle + noise + fault, push, &force, &estimate);
        statuses |= status;
        if (status == 0) {
            squared_errors += (estimate - speed) * (estimate - speed);
        } else {
            fallbacks++;
        }
    }
    printf("%s: fell back in %d of %d steps, with status bits %d.", condition, fallbacks, ticks, statuses);
    if (fallbacks < ticks) {
        printf(" Otherwise the speed was off by %.3f rad/s.", sqrt(squared_errors / (float)(ticks - fallbacks)));
    }
    puts("");
}

int main(void)
{
    if (observer_selftest(&work) != 0) {
        fputs("The model fails its self-test with this compiler and these flags.\n", stderr);
        return 1;
    }
    simulate("Healthy", 200, 0.0f);
    simulate("No reading", 3, NAN); /* These steps leave the state as it was. */
    simulate("Reading again", 100, 0.0f);
    simulate("Encoder slipped", 100, 2.0f);
    simulate("Encoder mended", 100, 0.0f);
    return 0;
}
