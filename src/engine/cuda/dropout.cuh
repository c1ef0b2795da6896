// Dropout by the hashes of src/engine/kernels/random.rs, so that a GPU drops what the CPU drops.

#pragma once

#include "views.cuh"

INLINE unsigned long long mix64(unsigned long long z) {
    z += 0x9e3779b97f4a7c15ull;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9ull;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebull;
    return z ^ (z >> 31);
}

INLINE unsigned mix32(unsigned h) {
    h = (h ^ (h >> 16)) * 0x85ebca6bu;
    h = (h ^ (h >> 13)) * 0xc2b2ae35u;
    return h ^ (h >> 16);
}

// One row's dropout. With a threshold of 0 it keeps everything.
struct Mask {
    unsigned long long key;
    unsigned threshold;
    float gain;

    __device__ float at(Int col) const {
        if (threshold == 0) return gain;
        return mix32(mix32(unsigned(key) + unsigned(col)) ^ unsigned(key >> 32)) < threshold ? 0.0f : gain;
    }
};

INLINE Mask mask_of(const View& keys, Int row, Int layer_key, Int head, Int threshold, float gain) {
    if (!keys.data) return {0, 0, 1.0f};
    const unsigned long long key = mix64(mix64(*place<unsigned long long>(keys, 0, row)) ^ layer_key);
    return {mix64(mix64(key) ^ head), unsigned(threshold), gain};
}
