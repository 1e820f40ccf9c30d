/* The device's side of `edgemp verify` and `edgemp bench`.
 *
 * Requests and replies are frames, as edgemp_frame.h describes, and floats cross as their bits. The bytes of a frame's
 * first word are the version, the kind, a sequence number, and which of the image's models is meant. A request's second
 * word is a count of calls. The device sends ACCEPTED when it begins to compute, and then the RESULT. After a damaged
 * frame, a reset or a silence, the desktop repeats its request. */
#include "edgemp_frame.h"
#include "edgemp_port.h"

/* How much of each model the image holds. The later levels cost flash and RAM that `predict` alone does not need. */
#define EDGEMP_PREDICT_ONLY 0
#define EDGEMP_WITH_LINEARIZE 1
#define EDGEMP_WITH_INPUT_COVARIANCE 2

typedef int (*edgemp_predict_function)(const float *x, float *mean, float *variance);

typedef struct {
    const char *sha256, *method;
    uint32_t samples, workspace_bytes, state_bytes;
    edgemp_predict_function predict; /* For a model with a state, this takes one step. */
    int (*selftest)(void);
    int (*linearize)(const float *x, const float *input_covariance, float *mean, float *covariance, float *jacobian);
} edgemp_model;

#include "edgemp_models.h"

/* This much stack must be free below edgemp_serve. Deeper use is reported as "at least" this. */
#ifndef EDGEMP_STACK_PROBE_BYTES
#define EDGEMP_STACK_PROBE_BYTES 1024
#endif

#define NOINLINE __attribute__((noinline))

enum { VERSION = 2, MAX_TIMED_CALLS = 64 };
enum { DESCRIBE = 1, PREDICT, LINEARIZE, SELFTEST, TIME, TIME_NOTHING, MEASURE_STACK, RESET, TIME_LINEARIZE, LINEARIZE_STACK };
enum { STARTED = 128, ACCEPTED, RESULT, DAMAGED, REFUSED, FAULT };

#define MODELS (sizeof edgemp_models / sizeof edgemp_models[0])
#define INPUTS ((size_t)EDGEMP_MODEL_INPUTS)
#define OUTPUTS ((size_t)EDGEMP_MODEL_OUTPUTS)
#define HAS_LINEARIZE (EDGEMP_COVERAGE >= EDGEMP_WITH_LINEARIZE)
#define INPUT_COVARIANCES (EDGEMP_COVERAGE >= EDGEMP_WITH_INPUT_COVARIANCE ? INPUTS * INPUTS : 0)

/* A request is a heading, a count of calls, the command's floats and a checksum. */
#define PREAMBLE 2
#define REQUEST_WORDS (PREAMBLE + INPUTS + INPUT_COVARIANCES + 1)

static float request_words[REQUEST_WORDS];
static edgemp_frame_reader reader = {request_words, REQUEST_WORDS, 0, 0, 0, false, false};
static const float *const x = request_words + PREAMBLE;

/* The means, then the variances or the covariance and the Jacobian. */
static float results[OUTPUTS + OUTPUTS * (HAS_LINEARIZE ? OUTPUTS + INPUTS : 1)];

static void begin_reply(uint32_t kind, uint32_t sequence) {
    edgemp_frame_begin();
    edgemp_frame_send_word(VERSION | kind << 8 | sequence << 16);
}

static void notify(uint32_t kind, uint32_t sequence) {
    begin_reply(kind, sequence);
    edgemp_frame_end();
}

/* An output that the model fails to write must not pass for the previous call's. */
static void spoil_results(void) {
    for (size_t i = 0; i < sizeof results / sizeof results[0]; ++i) results[i] = -1e30f;
}

/* ---- Time and stack ---- */

static int predict_nothing(const float *input, float *mean, float *variance) {
    (void)input, (void)mean, (void)variance;
    return 0;
}

#if HAS_LINEARIZE
static const edgemp_model *linearized;

static int linearize_in_full(const float *input, float *mean, float *covariance) {
    const float *input_covariance = INPUT_COVARIANCES > 0 ? input + INPUTS : NULL;
    return linearized->linearize(input, input_covariance, mean, covariance, covariance + OUTPUTS * OUTPUTS);
}
#endif

/* Read through a volatile, so that the compiler can neither inline the model nor move it past the clock. */
static edgemp_predict_function volatile measured;

static NOINLINE uint32_t time_one_call(void) {
    uint32_t start = edgemp_port_clock();
    measured(x, results, results + OUTPUTS);
    return edgemp_port_clock() - start;
}

/* Watches the clock for longer than a 16-bit timer lasts. Returns the step by which it ran backwards, or 0. */
static uint32_t backward_step(void) {
    uint32_t start = edgemp_port_clock(), last = start;
    for (uint32_t reads = 0; reads < 1ul << 21 && last - start < 1ul << 17; ++reads) {
        uint32_t step = edgemp_port_clock() - last;
        if (step > 0xFF000000u) return step;
        last += step;
    }
    return 0;
}

#define PAINT 0xA5C3965Au
#define PROBE_WORDS (EDGEMP_STACK_PROBE_BYTES / 4)

static volatile uintptr_t paint_bottom, stack_top;

static NOINLINE __attribute__((no_sanitize_address)) void paint_stack(void) {
    volatile uint32_t area[PROBE_WORDS];
    for (size_t i = 0; i < PROBE_WORDS; ++i) area[i] = PAINT;
    paint_bottom = (uintptr_t)area;
    stack_top = (uintptr_t)__builtin_dwarf_cfa(); /* the caller's stack pointer */
}

/* The model's frames fall where paint_stack's was, and the deepest of them ends where the paint begins. */
static NOINLINE __attribute__((no_sanitize_address)) uint32_t stack_of_one_call(void) {
#if defined(__unix__) || defined(__APPLE__)
    measured(x, results, results + OUTPUTS); /* A first call may run the dynamic linker. */
#endif
    paint_stack();
    measured(x, results, results + OUTPUTS);
    const volatile uint32_t *area = (const volatile uint32_t *)paint_bottom;
    size_t untouched = 0;
    while (untouched < PROBE_WORDS && area[untouched] == PAINT) ++untouched;
    return (uint32_t)(stack_top - (uintptr_t)(area + untouched));
}

/* ---- Requests ---- */

typedef struct {
    uint32_t version, command, sequence, model, calls;
    size_t floats;
} request;

static request parse_request(void) {
    uint32_t heading = edgemp_frame_word(&reader, 0);
    request parsed;
    parsed.version = heading & 0xFFu;
    parsed.command = heading >> 8 & 0xFFu;
    parsed.sequence = heading >> 16 & 0xFFu;
    parsed.model = heading >> 24;
    parsed.calls = edgemp_frame_word(&reader, 1);
    parsed.floats = edgemp_frame_length(&reader) - PREAMBLE;
    return parsed;
}

static bool is_valid(const request *asked) {
    if (asked->version != VERSION || asked->model >= MODELS || asked->calls > MAX_TIMED_CALLS) return false;
    switch (asked->command) {
    case DESCRIBE:
    case RESET:
    case SELFTEST:
    case TIME_NOTHING:
        return asked->floats == 0;
    case PREDICT:
    case TIME:
    case MEASURE_STACK:
        return asked->floats == INPUTS;
    case TIME_LINEARIZE:
    case LINEARIZE_STACK:
        return HAS_LINEARIZE && asked->floats == INPUTS;
    case LINEARIZE:
        return HAS_LINEARIZE && (asked->floats == INPUTS || asked->floats == INPUTS + INPUT_COVARIANCES);
    default:
        return false;
    }
}

/* Each answer is worked out in full before its first byte is sent, so that sending disturbs no measurement. */
static void send_result(const request *asked, const uint32_t *words, size_t word_count, size_t float_count) {
    begin_reply(RESULT, asked->sequence);
    for (size_t i = 0; i < word_count; ++i) edgemp_frame_send_word(words[i]);
    edgemp_frame_send_floats(results, float_count);
    edgemp_frame_end();
}

static void describe(const request *asked, edgemp_unit unit, float ticks_per_unit) {
    const edgemp_model *model = &edgemp_models[asked->model];
    begin_reply(RESULT, asked->sequence);
    edgemp_frame_send_text(model->sha256, 64);
    edgemp_frame_send_text(model->method, 16);
    edgemp_frame_send_word(model->samples);
    edgemp_frame_send_word(model->workspace_bytes);
    edgemp_frame_send_word(model->state_bytes);
    edgemp_frame_send_word(MODELS);
    edgemp_frame_send_word(INPUTS);
    edgemp_frame_send_word(OUTPUTS);
    edgemp_frame_send_word(EDGEMP_COVERAGE);
    edgemp_frame_send_word(unit);
    edgemp_frame_send_floats(&ticks_per_unit, 1);
    edgemp_frame_end();
}

static void run(const request *asked, bool is_repeat) {
    static uint32_t words[MAX_TIMED_CALLS];
    const edgemp_model *model = &edgemp_models[asked->model];
    float *second = results + OUTPUTS;

    /* The desktop repeats a request whose result was lost, and a state must not take that step twice. */
    if (is_repeat && asked->command == PREDICT) {
        send_result(asked, words, 1, 2 * OUTPUTS);
        return;
    }
    spoil_results();
    measured = asked->command == TIME_NOTHING ? predict_nothing : model->predict;
#if HAS_LINEARIZE
    if (asked->command >= TIME_LINEARIZE) { /* A dense input covariance is made here, since sending one is slow. */
        float *entries = request_words + PREAMBLE + INPUTS;
        for (size_t i = 0; i != INPUT_COVARIANCES; ++i) entries[i] = i % (INPUTS + 1) == 0 ? 3e-4f : 1e-4f;
        linearized = model;
        measured = linearize_in_full;
    }
#endif
    switch (asked->command) {
    case PREDICT:
        words[0] = (uint32_t)model->predict(x, results, second);
        send_result(asked, words, 1, 2 * OUTPUTS);
        break;
#if HAS_LINEARIZE
    case LINEARIZE: {
        const float *input_covariance = asked->floats > INPUTS ? x + INPUTS : NULL;
        words[0] = (uint32_t)model->linearize(x, input_covariance, results, second, second + OUTPUTS * OUTPUTS);
        send_result(asked, words, 1, OUTPUTS * (1 + OUTPUTS + INPUTS));
        break;
    }
#endif
    case SELFTEST:
        words[0] = (uint32_t)model->selftest();
        send_result(asked, words, 1, 0);
        break;
    case RESET:
        edgemp_reset();
        send_result(asked, words, 0, 0);
        break;
    case TIME:
    case TIME_NOTHING:
    case TIME_LINEARIZE:
        for (uint32_t call = 0; call < asked->calls; ++call) words[call] = time_one_call();
        if (asked->command == TIME_NOTHING) words[0] |= backward_step();
        send_result(asked, words, asked->calls, 0);
        break;
    case MEASURE_STACK:
    case LINEARIZE_STACK:
        words[0] = stack_of_one_call();
        words[1] = EDGEMP_STACK_PROBE_BYTES;
        send_result(asked, words, 2, 0);
        break;
    }
}

static void answer(edgemp_unit unit, float ticks_per_unit) {
    static uint32_t last_heading;

    /* Replies are ignored: answering them would never end on a line that echoes. */
    if (edgemp_frame_length(&reader) < PREAMBLE) return;
    request asked = parse_request();
    if (asked.command >= STARTED) return;
    const bool is_repeat = edgemp_frame_word(&reader, 0) == last_heading; /* it holds the sequence number */
    last_heading = edgemp_frame_word(&reader, 0);

    if (!is_valid(&asked)) {
        notify(REFUSED, asked.sequence);
    } else if (asked.command == DESCRIBE) {
        describe(&asked, unit, ticks_per_unit);
    } else {
        notify(ACCEPTED, asked.sequence);
        run(&asked, is_repeat);
    }
}

void edgemp_serve(edgemp_unit unit, float ticks_per_unit) {
    static bool started;
    if (!started) notify(STARTED, 0);
    started = true;

    for (int byte; (byte = edgemp_port_read()) >= 0;) {
        edgemp_frame_state state = edgemp_frame_receive(&reader, (uint8_t)byte);
        if (state == EDGEMP_FRAME_COMPLETE) answer(unit, ticks_per_unit);
        if (state == EDGEMP_FRAME_DAMAGED) notify(DAMAGED, 0);
    }
}

void edgemp_report_fault(uint32_t cause) {
    begin_reply(FAULT, 0);
    edgemp_frame_send_word(cause);
    edgemp_frame_end();
}
