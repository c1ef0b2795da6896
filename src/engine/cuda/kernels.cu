// The CUDA kernels. They read and write f32 or bf16, and compute in f32. None uses atomics, so
// results repeat. src/engine/primitives.rs says what each computes.

#include "dropout.cuh"
#include "lists.cuh"
#include "quantized.cuh"
#include "views.cuh"
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
#include "attention.cuh"
#endif

// `in` may have one row for all.
KERNEL copy_rows(View out, View in) {
    OWN_VALUES(out);
    store(out, row, col, load(in, in.rows == 1 ? 0 : row, col));
}

struct Moments {
    float mean, factor;
};

INLINE Moments moments(const View& x, Int row, Int centered, float epsilon) {
    float mean = 0.0f, squares = 0.0f;
    if (centered) {
        OWN_COLUMNS(x) {
            Values values = load(x, row, col);
            EACH(i) mean += values[i];
        }
        mean = reduce(mean, Plus()) / x.cols;
    }
    OWN_COLUMNS(x) {
        Values values = load(x, row, col);
        EACH(i) if (col + i < x.cols) squares += (values[i] - mean) * (values[i] - mean);
    }
    const float variance = reduce(squares, Plus()) / x.cols;
    // An overflow gives NaN. A row of zeros would hide that the model has diverged.
    return {mean, 1.0f / sqrtf(variance + epsilon) + (variance - variance)};
}

INLINE void store_normalized(const View& y, Int row, Int col, Values values, Values gains, const View& bias, Moments of) {
    Values shifts = {};
    if (bias.data) shifts = load(bias, 0, col);
    EACH(i) values[i] = (values[i] - of.mean) * of.factor * gains[i] + shifts[i];
    store(y, row, col, values);
}

// With an `addend`, it is `sum` that is normalized. A thread reads back only what it has written.
KERNEL normalize_rows(View y, View sum, View input, View addend, View weight, View bias, Int centered, float epsilon) {
    const Int row = blockIdx.x;
    if (addend.data) OWN_COLUMNS(input) {
        Values values = load(input, row, col), more = load(addend, row, col);
        EACH(i) values[i] += more[i];
        store(sum, row, col, values);
    }
    const View x = addend.data ? sum : input;
    const Moments of = moments(x, row, centered, epsilon);
    OWN_COLUMNS(x) store_normalized(y, row, col, load(x, row, col), load(weight, 0, col), bias, of);
}

// If they are given, `skip` is added to the gradient, and `y` gets the norm's output.
KERNEL normalize_back(View dx, View y, View x, View weight, View bias, View dy, View skip, Int centered, float epsilon) {
    const Int row = blockIdx.x;
    const Moments of = moments(x, row, centered, epsilon);
    float mean = 0.0f, along = 0.0f;
    OWN_COLUMNS(x) {
        Values values = load(x, row, col), gains = load(weight, 0, col), slopes = load(dy, row, col);
        EACH(i) {
            mean += slopes[i] * gains[i];
            along += slopes[i] * gains[i] * (values[i] - of.mean);
        }
    }
    mean = centered ? reduce(mean, Plus()) / x.cols : 0.0f;
    along = reduce(along, Plus()) * of.factor * of.factor / x.cols;
    OWN_COLUMNS(x) {
        Values values = load(x, row, col), gains = load(weight, 0, col), slopes = load(dy, row, col), sums = {};
        if (y.data) store_normalized(y, row, col, values, gains, bias, of);
        if (skip.data) sums = load(skip, row, col);
        EACH(i) sums[i] += of.factor * (slopes[i] * gains[i] - mean - (values[i] - of.mean) * along);
        store(dx, row, col, sums);
    }
}

enum Function { GELU, GELU_TANH, RELU, SILU, TANH, SIGMOID, IDENTITY };

struct Point {
    float value, slope;
};

INLINE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

INLINE Point point(Int function, float x) {
    switch (function) {
        case GELU: {
            const float below = 0.5f * erfcf(-0.70710678f * x);
            return {x * below, below + x * 0.39894228f * expf(-0.5f * x * x)};
        }
        case GELU_TANH: {
            const float linear = 1.59576912f, cubic = linear * 0.044715f;
            const float s = sigmoid(x * (linear + cubic * x * x));
            return {x * s, s + x * s * (1.0f - s) * (linear + 3.0f * cubic * x * x)};
        }
        case RELU:
            return {x <= 0.0f ? 0.0f : x, x <= 0.0f ? 0.0f : 1.0f};
        case SILU: {
            const float s = sigmoid(x);
            return {x * s, s + x * s * (1.0f - s)};
        }
        case SIGMOID: {
            const float s = sigmoid(x);
            return {s, s * (1.0f - s)};
        }
        case IDENTITY:
            return {x, 1.0f};
        default: {
            const float y = tanhf(x);
            return {y, 1.0f - y * y};
        }
    }
}

// f(x), times `up` if there is one.
KERNEL activate(View y, View x, View up, Int function) {
    OWN_VALUES(y);
    Values values = load(x, row, col);
    EACH(i) values[i] = point(function, values[i]).value;
    if (up.data) {
        Values factors = load(up, row, col);
        EACH(i) values[i] *= factors[i];
    }
    store(y, row, col, values);
}

// If it is given, `y` gets the activation's output.
KERNEL activate_back(View dx, View dup, View y, View x, View up, View dy, Int function) {
    OWN_VALUES(dy);
    Values values = load(x, row, col), slopes = load(dy, row, col), factors, outputs;
    EACH(i) factors[i] = 1.0f;
    if (up.data) factors = load(up, row, col);
    EACH(i) {
        const Point at = point(function, values[i]);
        outputs[i] = at.value * factors[i];
        values[i] = slopes[i] * factors[i] * at.slope;
        factors[i] = slopes[i] * at.value;
    }
    store(dx, row, col, values);
    if (up.data) store(dup, row, col, factors);
    if (y.data) store(y, row, col, outputs);
}

// A row of `angles` is [cosines | sines], as wide as a head. Columns from `width` on are copied.
KERNEL rotate_heads(View y, View x, View angles, Int width, float sign) {
    OWN_VALUES(y);
    const unsigned half = angles.cols / 2;
    Values values = load(x, row, col);
    // Turns the values from the `i`th on, as many as `read` gives.
    auto turn = [&](int i, int count, auto read) {
        const unsigned within = unsigned(col + i) % (2 * half), pair = within % half;
        Values others = read(x, within < half ? col + i + half : col + i - half);
        Values cosines = read(angles, pair), sines = read(angles, half + pair);
        const float way = within < half ? -sign : sign;
        UPTO(n, count) values[i + n] = values[i + n] * cosines[n] + others[n] * way * sines[n];
    };
    if (half % WIDTH != 0) {
        EACH(i) if (col + i < width) turn(i, 1, [&](const View& view, Int at) { return Values{get(view, row, at)}; });
    } else if (col < width) {
        turn(0, WIDTH, [&](const View& view, Int at) { return load(view, row, at); });
    }
    store(y, row, col, values);
}

KERNEL drop_out(View y, View x, View keys, Int layer_key, Int threshold, float gain) {
    OWN_VALUES(y);
    const Mask mask = mask_of(keys, row, layer_key, 0, threshold, gain);
    Values values = load(x, row, col);
    EACH(i) values[i] *= mask.at(col + i);
    store(y, row, col, values);
}

// Attention's weights after dropout, and given their gradient, that of the scores too. A row of
// `queries` is the first column that it sees, the end of these, its token and its head.
KERNEL softmax(View weights, View dscores, View scores, View dweights, View queries, View keys,
               Int first_key, float scale, Int layer_key, Int threshold, float gain) {
    const Int row = blockIdx.x;
    auto field = [&](int index) { return Int(*place<unsigned>(queries, row, index)); };
    const Int start = field(0), end = field(1);
    const Mask mask = mask_of(keys, field(2), layer_key, field(3), threshold, gain);
    auto sees = [&](Int col) { return start <= col && col < end; };
    auto sees_some = [&](Int col) { return start < col + WIDTH && col < end; };

    float largest = -INFINITY, total = 0.0f, along = 0.0f;
    OWN_COLUMNS(scores) if (sees_some(col)) {
        Values values = load(scores, row, col);
        EACH(i) if (sees(col + i)) largest = fmaxf(largest, values[i] * scale);
    }
    largest = reduce(largest, Larger());
    OWN_COLUMNS(scores) if (sees_some(col)) {
        Values values = load(scores, row, col), slopes = {};
        if (dweights.data) slopes = load(dweights, row, col);
        EACH(i) if (sees(col + i)) {
            const float share = expf(values[i] * scale - largest);
            total += share;
            if (dweights.data) along += share * mask.at(first_key + col + i) * slopes[i];
        }
    }
    const float factor = 1.0f / reduce(total, Plus());
    if (dweights.data) along = reduce(along, Plus()) * factor;
    OWN_COLUMNS(scores) {
        Values kept = {}, changes = {};
        if (sees_some(col)) {
            Values values = load(scores, row, col), slopes = {};
            if (dweights.data) slopes = load(dweights, row, col);
            EACH(i) if (sees(col + i)) {
                const float weight = expf(values[i] * scale - largest) * factor;
                const float keep = mask.at(first_key + col + i);
                kept[i] = weight * keep;
                changes[i] = scale * weight * (keep * slopes[i] - along);
            }
        }
        store(weights, row, col, kept);
        if (dweights.data) store(dscores, row, col, changes);
    }
}

// Each row's cross-entropy, whether its first largest logit is the target's, and the gradient.
KERNEL cross_entropy(View scores, View dlogits, View logits, View targets) {
    const Int row = blockIdx.x, target = *place<unsigned>(targets, 0, row);
    float largest = -INFINITY, total = 0.0f, earlier = 0.0f;
    OWN_COLUMNS(logits) {
        Values values = load(logits, row, col);
        EACH(i) if (col + i < logits.cols) largest = fmaxf(largest, values[i]);
    }
    largest = reduce(largest, Larger());
    OWN_COLUMNS(logits) {
        Values values = load(logits, row, col);
        EACH(i) if (col + i < logits.cols) {
            total += expf(values[i] - largest);
            if (col + i < target && values[i] == largest) earlier = 1.0f;
        }
    }
    total = reduce(total, Plus());
    earlier = reduce(earlier, Larger());
    if (threadIdx.x == 0) {
        const float logit = get(logits, row, target);
        set(scores, row, 0, largest - logit + logf(total));
        set(scores, row, 1, logit == largest && earlier == 0.0f);
    }
    const float factor = 1.0f / total;
    if (dlogits.data) OWN_COLUMNS(logits) {
        Values values = load(logits, row, col);
        EACH(i) values[i] = expf(values[i] - largest) * factor - (col + i == target);
        store(dlogits, row, col, values);
    }
}
