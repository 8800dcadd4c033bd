// Kernels that compute each element from the same element of views with any strides.
#include "storage.cuh"

constexpr int MAX_OPERANDS = 6;

struct Strided {
    Array array;
    Index strides[MAX_RANK];
};

// Axes are listed innermost first, and the innermost one counts vectors, not elements.
struct MapArgs {
    Index count, rank, shape[MAX_RANK];
    Strided operands[MAX_OPERANDS];
    Index op;
    float scale, shift;
};

// MAP opens the scalar and the vector entry points of name<N>.
#define MAP(name)                                   \
    MERGEABLE(name##_1, MapArgs) { name<1>(args); } \
    MERGEABLE(name##_4, MapArgs) { name<4>(args); }

// Cursor is the place of one vector of N elements in each operand.
template <int N, int operands> struct Cursor {
    const MapArgs &args;
    Index offsets[operands];

    DEVICE Cursor(const MapArgs &args, Index item) : args(args) {
        UNROLLED(k, operands) offsets[k] = 0;
        UNROLLED(axis, MAX_RANK) {
            if (axis >= args.rank) break;
            Index position = item;
            if (axis + 1 < args.rank) {
                item /= args.shape[axis];
                position -= item * args.shape[axis];
            }
            if (axis == 0) position *= N;
            UNROLLED(k, operands) offsets[k] += position * args.operands[k].strides[axis];
        }
    }

    template <class T> DEVICE void get(int k, T (&to)[N]) const {
        if (N > 1 && args.operands[k].strides[0] == 0) {
            T repeated[1];
            load(repeated, args.operands[k].array, offsets[k]);
            UNROLLED(i, N) to[i] = repeated[0];
        } else {
            load(to, args.operands[k].array, offsets[k]);
        }
    }

    template <class T> DEVICE void set(int k, const T (&from)[N]) const {
        store(args.operands[k].array, offsets[k], from);
    }
};

// fill's op is the word to write.
template <int N> DEVICE void fill(const MapArgs &args) {
    Word words[N];
    UNROLLED(i, N) words[i] = Word(args.op);
    EACH_ITEM(item, args.count) Cursor<N, 1>(args, item).set(0, words);
}
MAP(fill)

DEVICE Word convert(Word word, DType from, DType to) {
    if (from <= F16) {
        if (to == Bool) return as_float(word) != 0.0f;
        return to == I32 ? Word(truncate_to_int(as_float(word))) : word;
    }
    if (to <= F16) return as_bits(float(int32_t(word)));
    return to == Bool ? Word(word != 0) : word;
}

template <int N> DEVICE void copy(const MapArgs &args) {
    EACH_ITEM(item, args.count) {
        Cursor<N, 2> at(args, item);
        Word x[N];
        at.get(1, x);
        UNROLLED(i, N) x[i] = convert(x[i], args.operands[1].array.type, args.operands[0].array.type);
        at.set(0, x);
    }
}
MAP(copy)

DEVICE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

// UnaryOp follows tensor.UnaryOp.
enum class UnaryOp { Neg, Abs, Sign, Exp, Log, Sqrt, Tanh, Sigmoid, SiLU, GELU, ReLU, Sin, Cos, Erf, Softplus, Round };

OUT_OF_LINE float apply_unary(UnaryOp op, float x) {
    switch (op) {
    case UnaryOp::Neg: return -x;
    case UnaryOp::Abs: return fabsf(x);
    case UnaryOp::Sign: return x > 0.0f ? 1.0f : x < 0.0f ? -1.0f : x;
    case UnaryOp::Exp: return expf(x);
    case UnaryOp::Log: return logf(x);
    case UnaryOp::Sqrt: return sqrtf(x);
    case UnaryOp::Tanh: return tanhf(x);
    case UnaryOp::Sigmoid: return sigmoid(x);
    case UnaryOp::SiLU: return x * sigmoid(x);
    case UnaryOp::GELU: return 0.5f * x * erfcf(x * -0.70710678f);
    case UnaryOp::ReLU: return x < 0.0f ? 0.0f : x;
    case UnaryOp::Sin: return sinf(x);
    case UnaryOp::Cos: return cosf(x);
    case UnaryOp::Erf: return erff(x);
    case UnaryOp::Softplus: return fmaxf(x, 0.0f) + log1pf(expf(-fabsf(x)));
    default: return rintf(x);
    }
}

template <int N> DEVICE void unary(const MapArgs &args) {
    EACH_ITEM(item, args.count) {
        Cursor<N, 2> at(args, item);
        float x[N];
        at.get(1, x);
        UNROLLED(i, N) x[i] = apply_unary(UnaryOp(args.op), x[i]);
        at.set(0, x);
    }
}
MAP(unary)

template <int N> DEVICE void affine(const MapArgs &args) {
    EACH_ITEM(item, args.count) {
        Cursor<N, 2> at(args, item);
        float x[N];
        at.get(1, x);
        UNROLLED(i, N) x[i] = x[i] * args.scale + args.shift;
        at.set(0, x);
    }
}
MAP(affine)

// BinaryOp follows tensor.BinaryOp.
enum class BinaryOp { Add, Sub, Mul, Div, Min, Max, SiLUSlope, GeGLU, GeGLUSlope, Equal, Less, LessEqual };

template <class T> DEVICE Word compare(BinaryOp op, T a, T b) {
    return op == BinaryOp::Equal ? a == b : op == BinaryOp::Less ? a < b : a <= b;
}

// GELU's tanh form is x * sigmoid(k*x), for k = GELU_LINEAR + GELU_CUBIC * x².
constexpr float GELU_LINEAR = 1.59576912f, GELU_CUBIC = 0.044715f * GELU_LINEAR;

DEVICE float gelu_sigmoid(float x) { return apply_unary(UnaryOp::Sigmoid, x * (GELU_LINEAR + GELU_CUBIC * x * x)); }

DEVICE Word apply_float(BinaryOp op, float a, float b) {
    switch (op) {
    case BinaryOp::Add: return as_bits(a + b);
    case BinaryOp::Sub: return as_bits(a - b);
    case BinaryOp::Mul: return as_bits(a * b);
    case BinaryOp::Div: return as_bits(a / b);
    case BinaryOp::Min: return as_bits(a < b || is_nan(a) ? a : b);
    case BinaryOp::Max: return as_bits(a > b || is_nan(a) ? a : b);
    case BinaryOp::SiLUSlope: {
        const float sigmoid = apply_unary(UnaryOp::Sigmoid, b);
        return as_bits(a * sigmoid * (1.0f + b * (1.0f - sigmoid)));
    }
    case BinaryOp::GeGLU: return as_bits(a * (b * gelu_sigmoid(b)));
    case BinaryOp::GeGLUSlope: {
        const float sigmoid = gelu_sigmoid(b), growth = GELU_LINEAR + 3.0f * GELU_CUBIC * b * b;
        return as_bits(a * sigmoid * (1.0f + b * (1.0f - sigmoid) * growth));
    }
    default: return compare(op, a, b);
    }
}

DEVICE Word apply_integer(BinaryOp op, Word a, Word b) {
    switch (op) {
    case BinaryOp::Add: return a + b;
    case BinaryOp::Sub: return a - b;
    case BinaryOp::Mul: return a * b;
    case BinaryOp::Min: return int32_t(a) < int32_t(b) ? a : b;
    case BinaryOp::Max: return int32_t(a) > int32_t(b) ? a : b;
    default: return compare(op, int32_t(a), int32_t(b));
    }
}

// Without a right operand, binary takes args.scale.
template <int N> DEVICE void binary(const MapArgs &args) {
    const BinaryOp op = BinaryOp(args.op);
    EACH_ITEM(item, args.count) {
        Cursor<N, 3> at(args, item);
        Word a[N], b[N];
        at.get(1, a);
        UNROLLED(i, N) b[i] = as_bits(args.scale);
        if (args.operands[2].array.data) at.get(2, b);
        if (args.operands[1].array.type <= F16) {
            UNROLLED(i, N) a[i] = apply_float(op, as_float(a[i]), as_float(b[i]));
        } else {
            UNROLLED(i, N) a[i] = apply_integer(op, a[i], b[i]);
        }
        at.set(0, a);
    }
}
MAP(binary)

template <int N> DEVICE void where(const MapArgs &args) {
    EACH_ITEM(item, args.count) {
        Cursor<N, 4> at(args, item);
        Word condition[N], a[N], b[N];
        at.get(1, condition);
        at.get(2, a);
        at.get(3, b);
        UNROLLED(i, N) a[i] = condition[i] ? a[i] : b[i];
        at.set(0, a);
    }
}
MAP(where)

template <int N> DEVICE void swiglu(const MapArgs &args) {
    EACH_ITEM(item, args.count) {
        Cursor<N, 3> at(args, item);
        float gate[N], up[N];
        at.get(1, gate);
        at.get(2, up);
        UNROLLED(i, N) up[i] *= gate[i] * sigmoid(gate[i]);
        at.set(0, up);
    }
}
MAP(swiglu)

// rope's operands are both halves of the result, both halves of the input, cos and sin.
template <int N> DEVICE void rope(const MapArgs &args) {
    EACH_ITEM(item, args.count) {
        Cursor<N, 6> at(args, item);
        float a[N], b[N], cosine[N], sine[N], low[N], high[N];
        at.get(2, a);
        at.get(3, b);
        at.get(4, cosine);
        at.get(5, sine);
        UNROLLED(i, N) {
            low[i] = a[i] * cosine[i] - b[i] * sine[i];
            high[i] = b[i] * cosine[i] + a[i] * sine[i];
        }
        at.set(0, low);
        at.set(1, high);
    }
}
MAP(rope)
