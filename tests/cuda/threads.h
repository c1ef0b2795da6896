// What a CUDA kernel needs to compile as C++ and run on the host.
//
// The threads of a block are fibers. Each warp runs until it meets a barrier, and warps and threads
// take turns in one order in even blocks and in the other in odd ones, so that a missing barrier shows.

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
#define __launch_bounds__(...)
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

enum Stop { EXCHANGE, BARRIER, END };

struct Fiber {
    jmp_buf resume;
    char stack[1 << 15];
    bool has_started = false;
    Stop stop;
    unsigned exchanges = 0;
};

static thread_local std::deque<Fiber> all;
static thread_local jmp_buf scheduler;
static thread_local const std::function<void()>* kernel;

[[gnu::noinline]] inline void yield(Stop stop) {
    all[threadIdx.x].stop = stop;
    if (!_setjmp(all[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

inline void work() {
    for (;;) {
        (*kernel)();
        yield(END);
    }
}

[[gnu::noinline]] inline Stop take_turn(unsigned thread) {
    threadIdx.x = thread;
    if (_setjmp(scheduler)) return all[threadIdx.x].stop;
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

// Gives each a turn. All have to stop for the same reason, or some would wait for ever.
template <typename Turn>
Stop in_turns(unsigned count, Turn turn) {
    auto nth = [&](unsigned i) { return turn(blockIdx.x % 2 ? count - 1 - i : i); };
    const Stop stop = nth(0);
    for (unsigned i = 1; i < count; ++i) CHECK(nth(i) == stop);
    return stop;
}

inline Stop run_warp(unsigned warp) {
    for (;;) {
        const Stop stop = in_turns(32, [&](unsigned lane) { return take_turn(32 * warp + lane); });
        if (stop != EXCHANGE) return stop;
    }
}

// What each lane of the warp has offered. It is valid until the next exchange.
template <typename T>
const T* exchange(const T& own) {
    static thread_local T offered[2][32];
    T* lanes = offered[all[threadIdx.x].exchanges++ % 2];
    lanes[threadIdx.x % 32] = own;
    yield(EXCHANGE);
    return lanes;
}

inline void run(unsigned blocks, unsigned threads, const std::function<void()>& body) {
    CHECK(0 < blocks && blocks < 1u << 31 && 0 < threads && threads <= 1024 && threads % 32 == 0);
    while (all.size() < threads) all.emplace_back();
    kernel = &body, gridDim.x = blocks, blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
        while (in_turns(threads / 32, run_warp) != END) {}
    }
}

}  // namespace fibers

inline void __syncthreads() { fibers::yield(fibers::BARRIER); }

inline float __shfl_xor_sync(unsigned, float value, int offset) {
    return fibers::exchange(value)[(threadIdx.x ^ offset) % 32];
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
