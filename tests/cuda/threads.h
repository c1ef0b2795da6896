// What a CUDA kernel needs to compile as C++ and run on the host.
//
// The threads of a block are fibers. Each runs until it meets a barrier or a shuffle, and they take
// turns in one order in even blocks and in the other in odd ones, so that a missing barrier shows.

#pragma once

#undef _FORTIFY_SOURCE  // it forbids a jump to another stack
#include <math.h>
#include <setjmp.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>

#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static thread_local
#define CHECK(condition) ((condition) ? void() : fail(__FILE__, __LINE__, #condition))

[[noreturn]] inline void fail(const char* file, int line, const char* what) {
    std::fprintf(stderr, "%s:%d: does not hold: %s\n", file, line, what);
    std::abort();
}

struct Index {
    unsigned x;
};
static thread_local Index threadIdx, blockIdx, blockDim, gridDim;

namespace fibers {

struct Fiber {
    jmp_buf resume;
    char stack[1 << 15];
    bool has_started = false, is_done = false;
    unsigned shuffles = 0;
    float offered[2];
};

static thread_local std::deque<Fiber> all;
static thread_local jmp_buf scheduler;
static thread_local const std::function<void()>* kernel;

[[gnu::noinline]] inline void yield() {
    if (!_setjmp(all[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

inline void work() {
    for (;;) {
        (*kernel)();
        all[threadIdx.x].is_done = true;
        yield();
    }
}

// Returns whether the thread has ended.
[[gnu::noinline]] inline bool take_turn(unsigned thread) {
    threadIdx.x = thread;
    if (_setjmp(scheduler)) return all[threadIdx.x].is_done;
    Fiber& fiber = all[thread];
    if (fiber.has_started) _longjmp(fiber.resume, 1);
    fiber.has_started = true;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
    makecontext(&context, work, 0);
    setcontext(&context);
    std::abort();
}

inline void run(unsigned blocks, unsigned threads, const std::function<void()>& body) {
    CHECK(0 < blocks && blocks < 1u << 31 && 0 < threads && threads <= 1024 && threads % 32 == 0);
    while (all.size() < threads) all.emplace_back();
    kernel = &body, gridDim.x = blocks, blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
        for (unsigned i = 0; i < threads; ++i) all[i].is_done = false, all[i].shuffles = 0;
        for (unsigned ended = 0; ended == 0;) {
            for (unsigned i = 0; i < threads; ++i) ended += take_turn(blockIdx.x % 2 ? threads - 1 - i : i);
            CHECK(ended == 0 || ended == threads);  // or some would wait for ever
        }
    }
}

}  // namespace fibers

inline void __syncthreads() { fibers::yield(); }

inline float __shfl_xor_sync(unsigned, float value, int offset) {
    fibers::Fiber& own = fibers::all[threadIdx.x];
    const unsigned slot = own.shuffles++ % 2;
    own.offered[slot] = value;
    fibers::yield();
    return fibers::all[threadIdx.x ^ offset].offered[slot];
}

inline unsigned __float_as_uint(float value) {
    unsigned bits;
    std::memcpy(&bits, &value, sizeof bits);
    return bits;
}

inline float __uint_as_float(unsigned bits) {
    float value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
}
