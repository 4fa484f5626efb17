// Which taps join a position of the result to the image, along one spatial axis.
//
// The image is x, or dy in the data gradient (BACKWARD). There, position i * PHASES + phase of the result is pixel i
// of that phase, and only some taps reach it. Everything else has one phase.
#include "epilogue.h"

typedef STORED(OPERAND_TYPE) operand_t;

// Pixel i and the phase's tap u meet the image at i * STEP + shift + u * TAP_STEP. That is tap first_tap + u * SKIP.
typedef struct { int phase, first_tap, taps, shift; } Window;

// `inverse` is that of the dilation, modulo `skip`.
INLINE Window window_of(int phase, int phases, int taps, int pad, int dilation, int skip, int inverse) {
    Window window = {phase, 0, taps, BACKWARD ? pad : -pad};
    if (phases > 1) {
        const int common = phases / skip, reach = phase + pad;
        const int first = inverse == 1 ? reach / common % skip : (ulong)(reach / common) * inverse % (uint)skip;
        const bool reached = reach % common == 0 && first < taps;
        window.first_tap = reached ? first : 0;
        window.taps = reached ? CEIL_DIV(taps - first, skip) : 0;
        window.shift = (reach - window.first_tap * dilation) / phases;
    }
    return window;
}
#define WINDOW(axis, taps, phase) \
    window_of(phase, PHASES_##axis, taps, PAD_##axis, DILATION_##axis, SKIP_##axis, INVERSE_##axis)
#define TAP_STEP(axis) (BACKWARD ? -(DILATION_##axis / (PHASES_##axis / SKIP_##axis)) : DILATION_##axis)

// For kernels that unroll the taps of an axis: the phase that a tap reaches, and where it meets the image for pixel 0,
// counted from CORNER.
#define MODULO(a, b) (((a) % (b) + (b)) % (b))
#define PHASE_OF(axis, tap) MODULO((tap) * DILATION_##axis - PAD_##axis, PHASES_##axis)
#define REACH(shift, phases) (BACKWARD ? (MODULO(shift, phases) - (shift)) / (phases) : (shift))
#define REACH_OF(axis, tap) (REACH((tap) * DILATION_##axis - PAD_##axis, PHASES_##axis) - CORNER_##axis)
