/* The Python binding: shares a job's rows among threads, and adds up their sums in a fixed order.

   Tensors come as addresses, so no torch header is needed, and one build serves every version of torch. */
#include <Python.h>

#include "job.h"
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#define CHUNK_ELEMENTS (1 << 15)
#define MOST_CHUNKS 256

typedef struct {
    const Job *job;
    Kernel *kernel;
    size_t scratch_bytes;
    int64_t n_chunks, chunk_rows, size;
    double *partials;
    _Atomic int64_t next;
} Work;

static const Kernels *instruction_sets[3][2]; /* for narrower scores, and for float64 */
static const char *instruction_set_names[3];
static int n_instruction_sets;

/* torch's own OpenMP team, if it has one. Its threads spin after each operation, and would compete with ours. */
static void (*run_on_team)(void (*)(void *), void *, unsigned threads, unsigned flags);

/* A forked child has the team's records but not its threads. */
static void forget_team(void) { run_on_team = NULL; }

static void take_chunks(void *argument) {
    Work *work = argument;
    char *memory = calloc(work->scratch_bytes + 64, 1);
    if (!memory) return;
#ifdef __x86_64__
    unsigned flags = _mm_getcsr();
    _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON); /* Denormal results would cost a hundred cycles each. */
#endif
    for (int64_t chunk; (chunk = work->next++) < work->n_chunks;) {
        int64_t first = chunk * work->chunk_rows, last = first + work->chunk_rows;
        work->kernel(work->job, first, last < work->job->n ? last : work->job->n, memory + -(uintptr_t)memory % 64,
                     work->partials + chunk * work->size);
    }
#ifdef __x86_64__
    _mm_setcsr(flags);
#endif
    free(memory);
}

static void *thread_main(void *work) {
    take_chunks(work);
    return NULL;
}

static void run_on_threads(Work *work, int threads) {
    if (threads > 1 && work->n_chunks > 1 && run_on_team) {
        run_on_team(take_chunks, work, threads, 0); /* Asking for fewer would shrink the team. */
        return;
    }
    pthread_t helpers[MOST_CHUNKS];
    int started = 0;
    while (started + 1 < threads && started + 1 < work->n_chunks && !pthread_create(helpers + started, NULL, thread_main, work))
        started++;
    take_chunks(work);
    while (started) pthread_join(helpers[--started], NULL);
}

/* Chunks depend on the shape alone, so the sums do not depend on the threads. Returns 0 if memory ran out. */
static int run(const Job *job, const Kernels *kernels, int kernel, int threads, double *sums, int64_t size) {
    memset(sums, 0, size * sizeof(double));
    if (!job->n) return 1;
    int64_t elements = size * 64 > CHUNK_ELEMENTS ? size * 64 : CHUNK_ELEMENTS;
    int64_t chunks = (job->n * job->k + elements - 1) / elements;
    chunks = chunks < MOST_CHUNKS ? chunks : MOST_CHUNKS;
    /* A map has no sums to keep in order. With one run of rows each, a thread finds them where torch's own left them. */
    if ((kernel == DIVIDE || kernel == VECTOR_MAP) && chunks > threads) chunks = threads;
    int64_t rows = (job->n + chunks - 1) / chunks;
    if (job->k <= 4096) rows += -rows & (MOST_LANES - 1);
    Work work = {job, kernels->kernels[kernel], kernels->scratch_bytes(job, kernel), (job->n + rows - 1) / rows, rows, size, NULL, 0};
    work.size += -size & 15; /* Keeps the threads off each other's cache lines. */
    if (!(work.partials = calloc(work.n_chunks * work.size, sizeof(double)))) return 0;
    run_on_threads(&work, threads);
    for (int64_t chunk = 0; chunk < work.n_chunks; chunk++)
        for (int64_t i = 0; i < size; i++) sums[i] += work.partials[chunk * work.size + i];
    free(work.partials);
    return work.next >= work.n_chunks;
}

/* Only scales that get derivatives are chained. */
static int chain_scales(Job *job, PyObject *scales) {
    double last[MOST_SCALES];
    if (PyTuple_Size(scales) > MOST_SCALES) return PyErr_SetString(PyExc_ValueError, "too many scales"), 0;
    for (; job->n_scales < PyTuple_Size(scales); job->n_scales++) {
        double scale = PyFloat_AsDouble(PyTuple_GetItem(scales, job->n_scales));
        int c = 0, derivatives = job->n_scales < job->n_derived;
        for (; c < job->n_chains; c++)
            if (derivatives && fabs(scale / last[c] - 2) < 1e-12 && job->chains[c].length < LONGEST_CHAIN) break;
        if (c == job->n_chains) job->chains[job->n_chains++] = (Chain){0, derivatives, {0}, scale / M_LN2};
        job->chains[c].members[job->chains[c].length++] = job->n_scales;
        last[c] = scale;
    }
    return !PyErr_Occurred();
}

static int address(PyObject *number, void *pointer) {
    void *value = PyLong_AsVoidPtr(number);
    memcpy(pointer, &value, sizeof value);
    return !PyErr_Occurred();
}

static PyObject *call(PyObject *module, PyObject *arguments) {
    Job job = {0};
    PyObject *scales;
    double *sums;
    long long n, k, row_stride, class_stride, size;
    int kernel, set, threads, done;
    (void)module;
    if (!PyArg_ParseTuple(arguments, "iiiO&LO&ipLLLLO&O&O&O!iiO&O&pp", &kernel, &set, &threads, address, &sums, &size,
                          address, &job.scores, &job.dtype, &job.probs, &n, &k, &row_stride, &class_stride, address, &job.labels,
                          address, &job.true_scores, address, &job.weights, &PyTuple_Type, &scales, &job.n_derived,
                          &job.n_bins, address, &job.out, address, &job.parameters, &job.center, &job.squares) ||
        !chain_scales(&job, scales))
        return NULL;
    if (kernel < 0 || kernel >= N_KERNELS || kernel == DIVIDE || kernel == VECTOR_MAP || set < 0 || set >= n_instruction_sets)
        return PyErr_Format(PyExc_ValueError, "there is no kernel %d of instruction set %d", kernel, set);
    job.n = n, job.k = k, job.row_stride = row_stride, job.class_stride = class_stride;
    job.extent = (n - 1) * row_stride + (k - 1) * class_stride + 1;
    Py_BEGIN_ALLOW_THREADS
    done = run(&job, instruction_sets[set][job.dtype == FLOAT64], kernel, threads, sums, size);
    Py_END_ALLOW_THREADS
    return done ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

/* As `starts_like_probabilities` in _data/signs.py. */
static int starts_like_probabilities(const float *scores, int64_t count) {
    for (int64_t i = 0; i < count && i < 6; i++)
        if (!(scores[i] >= -1e-3f && scores[i] <= 1 + 1e-3f)) return 0;
    return 1;
}

/* The entry of `forward`, where parsing the arguments of `call` would take longer than a row's arithmetic. Those that
   a fit decides come first: kernel, instruction set, center, doubts, parameters, bias, depth. Then come threads, n, k,
   the two strides, scores and out. With `doubts`, logits that may be probabilities are left to Python. */
static PyObject *map(PyObject *module, PyObject *const *given, Py_ssize_t count) {
    (void)module;
    if (count != 14) return PyErr_Format(PyExc_TypeError, "map takes 14 arguments");
    const int kernel = (int)PyLong_AsLong(given[0]), set = (int)PyLong_AsLong(given[1]), threads = (int)PyLong_AsLong(given[7]);
    Job job = {.center = given[2] == Py_True, .parameters = PyLong_AsVoidPtr(given[4]), .bias = PyLong_AsVoidPtr(given[5]),
               .depth = PyFloat_AsDouble(given[6]), .n = PyLong_AsLongLong(given[8]), .k = PyLong_AsLongLong(given[9]),
               .row_stride = PyLong_AsLongLong(given[10]), .class_stride = PyLong_AsLongLong(given[11]),
               .scores = PyLong_AsVoidPtr(given[12]), .out = PyLong_AsVoidPtr(given[13]), .dtype = FLOAT32};
    if (PyErr_Occurred()) return NULL;
    if ((kernel != DIVIDE && kernel != VECTOR_MAP) || set < 0 || set >= n_instruction_sets)
        return PyErr_Format(PyExc_ValueError, "there is no map %d of instruction set %d", kernel, set);
    /* Beyond these temperatures, logits that the kernel finds safe could overflow or underflow. */
    if (kernel == DIVIDE && !(job.parameters[0] > 1e-6 && job.parameters[0] < 1e6)) Py_RETURN_FALSE;
    if (given[3] == Py_True && starts_like_probabilities((const float *)job.scores, job.n * job.k)) Py_RETURN_FALSE;
    job.extent = (job.n - 1) * job.row_stride + (job.k - 1) * job.class_stride + 1;
    double doubts;
    int done;
    Py_BEGIN_ALLOW_THREADS
    done = run(&job, instruction_sets[set][0], kernel, threads, &doubts, 1);
    Py_END_ALLOW_THREADS
    return done ? PyBool_FromLong(doubts == 0) : PyErr_NoMemory();
}

static void offer(const char *name, const Kernels *floats, const Kernels *doubles) {
    instruction_set_names[n_instruction_sets] = name;
    instruction_sets[n_instruction_sets][0] = floats;
    instruction_sets[n_instruction_sets++][1] = doubles;
}

static PyObject *list_instruction_sets(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    const char **names = instruction_set_names;
    return Py_BuildValue(n_instruction_sets == 3 ? "(sss)" : n_instruction_sets == 2 ? "(ss)" : "(s)", names[0], names[1], names[2]);
}

static PyMethodDef methods[] = {
    {"call", call, METH_VARARGS, "Run a kernel. call.py lists the arguments."},
    {"map", (PyCFunction)(void (*)(void))map, METH_FASTCALL, "Run a kernel of forward, and say whether its result will do."},
    {"instruction_sets", list_instruction_sets, METH_NOARGS, "Those that this processor has, the fastest last."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_compiled", NULL, -1, methods, NULL, NULL, NULL, NULL};

PyMODINIT_FUNC PyInit__compiled(void) {
    n_instruction_sets = 0;
    offer("portable", &portable_floats, &portable_doubles);
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        offer("avx2", &avx2_floats, &avx2_doubles);
        if (__builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
            offer("avx512", &avx512_floats, &avx512_doubles);
    }
#endif
    void *team = dlsym(RTLD_DEFAULT, "GOMP_parallel");
    memcpy(&run_on_team, &team, sizeof team);
    pthread_atfork(NULL, NULL, forget_team);
    PyObject *module = PyModule_Create(&definition);
#ifdef Py_GIL_DISABLED
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED); /* Calls share nothing that they write. */
#endif
    return module;
}
