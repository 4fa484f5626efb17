// The end of every kernel: out = activation(ALPHA * scale * sum + bias + BETA * residual), rounded once.
//
// A kernel takes EPILOGUE_PARAMETERS, names an element of the result with site_at, and calls store_result with
// OUT_LANES sums that are neighbours along one axis. OUT_ALIGNED promises that whole runs are adjacent and aligned.
//
// Invariants
//   - A part that is not in use is not compiled, and its pointer is never read.
//   - NaN stays NaN through every activation.
#include "types.h"

#ifndef OUT_LANES
#define OUT_LANES 1
#endif
#ifndef OUT_ALIGNED
#define OUT_ALIGNED 0
#endif

typedef VECTOR(sum_t, OUT_LANES) sums_t;
typedef VECTOR(REAL, OUT_LANES) reals_t;
typedef VECTOR(STORED(OUT_TYPE), OUT_LANES) results_t;

// A position in the result and in each of the epilogue's tensors, or the distance between two.
typedef struct { index_t out, scale, bias, residual; } Site;
#define ORIGIN ((Site){0, 0, 0, 0})

INLINE Site site_at(const Sizes sizes, index_t g, index_t n, index_t c, index_t d, index_t h, index_t w) {
    Site site = {DISTANCE(OUT, g, n, c, d, h, w), 0, 0, 0};
#ifdef SCALE_TYPE
    site.scale = DISTANCE(SCALE, g, n, c, d, h, w);
#endif
#ifdef BIAS_TYPE
    site.bias = DISTANCE(BIAS, g, n, c, d, h, w);
#endif
#ifdef RESIDUAL_TYPE
    site.residual = DISTANCE(RESIDUAL, g, n, c, d, h, w);
#endif
    return site;
}

INLINE Site site_add(Site a, Site b) {
    const Site sum = {a.out + b.out, a.scale + b.scale, a.bias + b.bias, a.residual + b.residual};
    return sum;
}

#define REALS(value) ((reals_t)(REAL)(value))
#if FAST_SIGMOID  // NVIDIA's approximations are off by a few parts in 2**24, which a 16-bit result does not show
INLINE reals_t sigmoid_of(reals_t v) {
    float lanes[OUT_LANES];
    VSTORE(OUT_LANES, v * -M_LOG2E_F, lanes);
    UNROLL for (int i = 0; i < OUT_LANES; i++) {
        asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(lanes[i]) : "f"(lanes[i]));
        asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(lanes[i]) : "f"(1 + lanes[i]));
    }
    return VLOAD(OUT_LANES, lanes);
}
#else
#define sigmoid_of(v) (REALS(1) / (REALS(1) + exp(-(v))))
#endif
#define activation_identity(v) (v)
#define activation_relu(v) (v < REALS(0) ? REALS(0) : v)
#define activation_leaky_relu(v) (v < REALS(0) ? v * ARGUMENT_0 : v)
#define activation_clipped_relu(v) (activation_relu(v) > REALS(ARGUMENT_0) ? REALS(ARGUMENT_0) : activation_relu(v))
#define activation_elu(v) (v < REALS(0) ? expm1(v) * ARGUMENT_0 : v)
#define activation_silu(v) (v * sigmoid_of(v))
#define activation_gelu(v) (v * REALS(0.5f) * erfc(-v * sqrt((REAL)0.5f)))
#define activation_sigmoid(v) sigmoid_of(v)
#define activation_tanh(v) (tanh(v * ARGUMENT_0) * ARGUMENT_1)
#define activation_hardswish(v) (v * clamp(v * ((REAL)1 / 6) + REALS(0.5f), REALS(0), REALS(1)))
#define activation_softplus(v) (activation_relu(v) + log1p(exp(-fabs(v))))
#define activation_abs(v) fabs(v)
#define activation_power(v) pow(v * ARGUMENT_1 + ARGUMENT_0, REALS(ARGUMENT_2))

#ifdef SCALE_TYPE
DEFINE_GATHER(gather_scale, SCALE_TYPE, REAL, OUT_LANES)
#endif
#ifdef BIAS_TYPE
DEFINE_GATHER(gather_bias, BIAS_TYPE, REAL, OUT_LANES)
#endif
#ifdef RESIDUAL_TYPE
DEFINE_GATHER(gather_residual, RESIDUAL_TYPE, REAL, OUT_LANES)
#endif

#define EPILOGUE_PARAMETERS                                                                            \
    global STORED(OUT_TYPE) *restrict out, global const void *restrict scale,                          \
    global const void *restrict bias, global const void *restrict residual, const Sizes sizes
#define EPILOGUE_ARGUMENTS out, scale, bias, residual, sizes
#define ELEMENT(name, pointer, distance) ((global const STORED(JOIN(name, _TYPE)) *)(pointer) + JOIN(name, _OFFSET) + (distance))

// A run of one of the epilogue's tensors. name_VECTOR is the longest run that may be loaded as an aligned vector.
#define FUSED(name, part)                                                                                \
    (OUT_ALIGNED && name##_VECTOR >= OUT_LANES && step.part == 1                                         \
         ? WIDEN(name##_TYPE, REAL, OUT_LANES, LOAD_ALIGNED(name##_TYPE, OUT_LANES, ELEMENT(name, part, site.part))) \
         : gather_##part(ELEMENT(name, part, site.part), step.part, count))

// The scale and the bias of a run. They vary only along the channels, so a kernel may keep them for many runs.
typedef struct { reals_t scale, bias; } Channels;

INLINE Channels channels_at(EPILOGUE_PARAMETERS, Site site, Site step, index_t count) {
    Channels channels;
    if (OUT_ALIGNED) count = OUT_LANES;
#ifdef SCALE_TYPE
    channels.scale = FUSED(SCALE, scale);
#endif
#ifdef BIAS_TYPE
    channels.bias = FUSED(BIAS, bias);
#endif
    return channels;
}

// Faster than converting: the last bits of v + 1.5 * 2**52 are the nearest integer. Those of the usual NaN are 0.
#define LAST_BITS(v) REINTERPRET(long, OUT_LANES)((v) + 0x1.8p52)
#if ROUNDS_BY_ADDING && HAS_PTX && OUT_LANES > 1
INLINE uint pack_bytes(int2 pair, uint later) {
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(later) : "r"(pair.y), "r"(pair.x));
    return later;
}

// The high word of a large v is large too, with its sign.
INLINE results_t rounded(reals_t v) {
    const VECTOR(int, OUT_LANES) whole = CONVERT(int, OUT_LANES)(fabs(v) >= 0x1p30 ? REINTERPRET(long, OUT_LANES)(v) >> 32 : LAST_BITS(v));
#if OUT_LANES == 2
    return as_char4(pack_bytes(whole, 0)).lo;
#elif OUT_LANES == 4
    return as_char4(pack_bytes(whole.lo, pack_bytes(whole.hi, 0)));
#elif OUT_LANES == 8
    return as_char8((uint2)(pack_bytes(whole.s01, pack_bytes(whole.s23, 0)), pack_bytes(whole.s45, pack_bytes(whole.s67, 0))));
#else
    return NARROW(int8, OUT_LANES, whole);
#endif
}
#elif ROUNDS_BY_ADDING
INLINE results_t rounded(reals_t v) {
    v = v < REALS(-128) ? REALS(-128) : v;
    return CONVERT(char, OUT_LANES)(LAST_BITS(v > REALS(127) ? REALS(127) : v));
}
#else
#define rounded(v) NARROW(OUT_TYPE, OUT_LANES, v)
#endif

// The results for the first `count` of the sums, which belong at `site`, `site + step`, and so on.
INLINE results_t results_of(EPILOGUE_PARAMETERS, Channels channels, Site site, Site step, index_t count, sums_t sums) {
    if (OUT_ALIGNED) count = OUT_LANES;
#if HAS_EPILOGUE
    reals_t v = CONVERT(REAL, OUT_LANES)(sums);
#ifdef ALPHA
    v *= ALPHA;
#endif
#ifdef SCALE_TYPE
    v *= channels.scale;
#endif
#ifdef BIAS_TYPE
    v += channels.bias;
#endif
#if defined RESIDUAL_TYPE && !RESIDUAL_FIRST  // else the sums started from it
    v += FUSED(RESIDUAL, residual) * BETA;
#endif
    return rounded(ACTIVATION(v));
#else
    return NARROW(OUT_TYPE, OUT_LANES, sums);
#endif
}

INLINE void store_with(EPILOGUE_PARAMETERS, Channels channels, Site site, Site step, index_t count, sums_t sums) {
    const results_t results = results_of(EPILOGUE_ARGUMENTS, channels, site, step, count, sums);
    global STORED(OUT_TYPE) *first = out + OUT_OFFSET + site.out;
    if (OUT_ALIGNED) {
        STORE_ALIGNED(OUT_TYPE, OUT_LANES, results, first);
    } else if (step.out == 1 && count >= OUT_LANES) {
        VSTORE(OUT_LANES, results, first);
    } else {
        STORED(OUT_TYPE) lanes[OUT_LANES];
        VSTORE(OUT_LANES, results, lanes);
        UNROLL for (int i = 0; i < OUT_LANES; i++)
            if (i < count) first[i * step.out] = lanes[i];
    }
}

INLINE void store_result(EPILOGUE_PARAMETERS, Site site, Site step, index_t count, sums_t sums) {
    store_with(EPILOGUE_ARGUMENTS, channels_at(EPILOGUE_ARGUMENTS, site, step, count), site, step, count, sums);
}

#if OUT_LANES == 1
INLINE void store_one(EPILOGUE_PARAMETERS, Site site, sum_t sum) { store_result(EPILOGUE_ARGUMENTS, site, site, 1, sum); }
#endif
