/* One step of a control loop around a deployed policy. run.sh writes the header and compiles this. */
#ifndef POLICY_PREDICT_ONLY
#define POLICY_PREDICT_ONLY
#endif
#include "policy.h"

static policy_workspace work;

/* Acts only on observations like those in the log. Otherwise the action is zero, and the status says why. */
int control_step(const float observation[POLICY_INPUTS], float action[POLICY_OUTPUTS]) {
    float variance[POLICY_OUTPUTS];
    const int status = policy_predict(observation, action, variance, &work);
    if (status != 0) {
        for (int i = 0; i < POLICY_OUTPUTS; ++i) {
            action[i] = 0.0f; /* put your robot's safe action here */
        }
    }
    return status;
}
