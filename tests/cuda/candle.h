// Imitations of those of candle's CUDA kernels that the crate reaches, by their names.

#pragma once

#include <sstream>

namespace candle {

inline size_t size_of(Int type) { return type == U8 ? 1 : type == BF16 ? 2 : type == I64 ? 8 : 4; }

struct Array {
    void* data;
    Int type;

    double operator[](size_t i) const {
        if (type == U8) return static_cast<unsigned char*>(data)[i];
        if (type == U32) return static_cast<unsigned*>(data)[i];
        return get({data, 1, Int(i + 1), 0, type}, 0, i);
    }

    void put(size_t i, double value) const {
        if (type == U8) return void(static_cast<unsigned char*>(data)[i] = value);
        if (type == U32) return void(static_cast<unsigned*>(data)[i] = value);
        set({data, 1, Int(i + 1), 0, type}, 0, i, value);
    }
};

// A kernel's parameters, in their order.
struct Parameters {
    void** next;

    template <typename T>
    T take() { return *static_cast<T*>(*next++); }
    size_t size() { return take<size_t>(); }
    Array array(Int type) { return {take<void*>(), type}; }
    double scalar(Int type) { return Array{*next++, type}[0]; }
};

// The dimensions and then each operand's strides, or none if all are contiguous.
struct Layout {
    size_t rank;
    const size_t* info;

    explicit Layout(Parameters& from) : rank(from.size()), info(from.take<const size_t*>()) {}

    size_t at(size_t index, size_t operand = 0) const {
        size_t offset = 0;
        for (size_t d = rank; info && d-- > 0; index /= info[d]) offset += index % info[d] * info[(operand + 1) * rank + d];
        return info ? offset : index;
    }
};

#define OF(...) [](double x, [[maybe_unused]] double y) -> double { return __VA_ARGS__; }
const std::map<std::string, double (*)(double, double)> UNARY = {
    {"cast", OF(x)},        {"ucopy", OF(x)},       {"uneg", OF(-x)},           {"uabs", OF(fabs(x))},
    {"usqr", OF(x * x)},    {"usqrt", OF(sqrt(x))}, {"uexp", OF(exp(x))},       {"ulog", OF(log(x))},
    {"urecip", OF(1 / x)},  {"utanh", OF(tanh(x))}, {"urelu", OF(fmax(x, 0))},  {"usilu", OF(x / (1 + exp(-x)))},
    {"uerf", OF(erf(x))},   {"ugelu_erf", OF(x * erfc(-x * M_SQRT1_2) / 2)},
    {"ugelu", OF(x * (1 + tanh(M_2_SQRTPI * M_SQRT1_2 * (x + 0.044715 * x * x * x))) / 2)},
}, BINARY = {
    {"badd", OF(x + y)}, {"bsub", OF(x - y)}, {"bmul", OF(x * y)}, {"bdiv", OF(x / y)}, {"bmaximum", OF(fmax(x, y))},
    {"eq", OF(x == y)},  {"ge", OF(x >= y)},  {"lt", OF(x < y)},
};

inline void run(const std::string& name, void** values) {
    const std::map<std::string, Int> known = {{"f32", F32}, {"bf16", BF16}, {"u8", U8}, {"u32", U32}};
    std::string op, word;
    std::vector<Int> types;
    for (std::istringstream words(name); std::getline(words, word, '_');) {
        known.count(word) ? types.push_back(known.at(word)) : void(op += (op.empty() ? "" : "_") + word);
    }
    if (types.empty()) fail(__FILE__, __LINE__, ("there is an imitation of " + name).c_str());
    Parameters in{values};
    const Int type = types.back();

    if (op == "copy2d") {
        const Array from = in.array(type), to = in.array(type);
        size_t n[4];
        for (size_t& one : n) one = in.take<unsigned>();
        for (size_t i = 0; i < n[0] * n[1]; ++i) to.put(i / n[1] * n[3] + i % n[1], from[i / n[1] * n[2] + i % n[1]]);
    } else if (op == "is" || op == "gather" || op == "ia" || op == "sa") {
        const bool picks = op == "is" || op == "gather", has_one_list = op == "is" || op == "ia";
        in.next += op == "is" ? 3 : op == "gather";
        const Array ids = in.array(types[0]);
        in.next += op == "ia";
        const Array from = in.array(type), to = in.array(type);
        const size_t left = in.size(), source = in.size(), other = in.size(), right = in.size();
        const size_t count = picks ? other : source, bound = picks ? source : other;
        for (size_t i = 0; i < left * count * right; ++i) {
            const size_t id = ids[has_one_list ? i / right % count : i];
            const size_t there = (i / right / count * bound + id) * right + i % right;
            CHECK(id < bound);
            picks ? to.put(i, from[there]) : to.put(there, to[there] + from[i]);
        }
    } else if (op.rfind("fast_", 0) == 0) {
        const size_t all = in.size(), each = in.size();
        const Layout layout(in);
        const Array from = in.array(type), to = in.array(op == "fast_argmax" ? U32 : type);
        for (size_t i = 0; i < (op == "fast_sum_small" ? all : all / each); ++i) {
            double sum = 0, largest = -INFINITY, place = 0;
            for (size_t j = 0; j < each; ++j) {
                const double value = from[layout.at(i * each + j)];
                sum += value;
                if (value > largest) largest = value, place = j;
            }
            CHECK(op.find("min") == op.npos);
            to.put(i, op == "fast_max" ? largest : op == "fast_argmax" ? place : sum);
        }
    } else {
        const size_t count = in.size();
        const Layout layout(in);
        if (op == "const_set") {
            const double value = in.scalar(type);
            const Array to = in.array(type);
            for (size_t i = 0; i < count; ++i) to.put(layout.at(i), value);
        } else if (BINARY.count(op)) {
            const Array x = in.array(type), y = in.array(type), to = in.array(op[0] == 'b' ? type : U8);
            const auto function = BINARY.at(op);
            for (size_t i = 0; i < count; ++i) to.put(i, function(x[layout.at(i)], y[layout.at(i, 1)]));
        } else if (op == "upowf") {
            const double power = in.scalar(type);
            const Array x = in.array(type), to = in.array(type);
            for (size_t i = 0; i < count; ++i) to.put(i, pow(x[layout.at(i)], power));
        } else if (op == "affine" || UNARY.count(op)) {
            const Array x = in.array(types[0]), to = in.array(type);
            const auto function = UNARY.at(op == "affine" ? "cast" : op);
            const double factor = op == "affine" ? in.scalar(type) : 1, shift = op == "affine" ? in.scalar(type) : 0;
            for (size_t i = 0; i < count; ++i) to.put(i, function(x[layout.at(i)], 0) * factor + shift);
        } else {
            fail(__FILE__, __LINE__, ("there is an imitation of " + name).c_str());
        }
    }
}

}  // namespace candle
