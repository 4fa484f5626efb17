// One multiprocessor, for emulator.py. Threads are fibres, and each runs until it must wait.
//
// An instruction's function takes its operands in `v`, numbered as in its text. Local memory starts as NaN, and the
// target of a copy is NaN until the thread has waited for it.
#include <math.h>
#include <setjmp.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

typedef uint8_t byte;
typedef uint64_t operand;
enum { MOST_THREADS = 1024, STACK_BYTES = 1 << 18, MOST_COPIES = 1024, WHOLE_GROUP = 16 };

typedef struct { byte *to, *from; int bytes, valid, batch; } Copy;
typedef struct { int arrived, round; } Meeting;
static struct { jmp_buf place; bool is_started, is_done; Copy copies[MOST_COPIES]; int pending, batch; } threads[MOST_THREADS];
static Meeting warps[MOST_THREADS / 32], barriers[WHOLE_GROUP + 1];
static uint32_t posted[MOST_THREADS][6];
static jmp_buf scheduler;
static int me, group, group_size, progress;
static const char *fault;
static void *arguments, *sizes;
extern byte __start_local_memory[] __attribute__((weak)), __stop_local_memory[] __attribute__((weak));
extern void entry(void *arguments, void *sizes);

static void yield(void) { if (!_setjmp(threads[me].place)) _longjmp(scheduler, 1); }
static void require(bool holds, const char *otherwise) { if (!holds) fault = otherwise, yield(); }

static void meet(Meeting *meeting, int count) {
    const int round = meeting->round;
    progress++;
    if (++meeting->arrived == count) meeting->arrived = 0, meeting->round++;
    while (meeting->round == round) yield();
}

static void run_thread(void) {
    entry(arguments, sizes);
    threads[me].is_done = true, progress++;
    yield();
}

static void resume(void) {
    static byte stacks[MOST_THREADS][STACK_BYTES];
    static ucontext_t context;
    if (_setjmp(scheduler)) return;
    if (threads[me].is_started) _longjmp(threads[me].place, 1);
    threads[me].is_started = true;
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = stacks[me], .ss_size = STACK_BYTES};
    makecontext(&context, run_thread, 0);
    setcontext(&context);
}

// Returns NULL, or what went wrong.
const char *launch(void *addresses, void *last_argument, int groups, int size) {
    arguments = addresses, sizes = last_argument, group_size = size, fault = NULL;
    for (group = 0; group < groups; group++) {
        if (__start_local_memory) memset(__start_local_memory, 0xff, __stop_local_memory - __start_local_memory);
        memset(warps, 0, sizeof warps), memset(barriers, 0, sizeof barriers);
        for (me = 0; me < size; me++) threads[me].is_started = threads[me].is_done = threads[me].pending = 0;
        do {
            progress = 0;
            for (me = 0; me < size && !fault; me++) if (!threads[me].is_done) resume();
        } while (progress && !fault);
        for (me = 0; me < size && !fault; me++) if (!threads[me].is_done) fault = "a wait never ends";
        if (fault) break;
    }
    return fault;
}

int local_id(void) __asm__("nvvm.read.ptx.sreg.tid.x");
int group_id(void) __asm__("nvvm.read.ptx.sreg.ctaid.x");
int group_row(void) __asm__("nvvm.read.ptx.sreg.ctaid.y");
void group_barrier(void) __asm__("nvvm.barrier0");
int local_id(void) { return me; }
int group_id(void) { return group; }
int group_row(void) { return 0; }
void group_barrier(void) { meet(&barriers[WHOLE_GROUP], group_size); }
void named_barrier(operand *v) { meet(&barriers[v[0] % WHOLE_GROUP], v[1]); }
void warp_barrier(void) { meet(&warps[me / 32], 32); }
void nothing(void) {}

static byte *local(uint32_t address, int alignment) {
    byte *at = __start_local_memory + ((address - (uint32_t)(uintptr_t)__start_local_memory) & 0x3ffff);
    require(at < __stop_local_memory && address % alignment == 0, "an address in local memory is outside it or misaligned");
    return at;
}

static byte *global(operand address, int alignment) {
    require(address % alignment == 0, "an address in global memory is misaligned");
    return (byte *)address;
}

static uint32_t swizzled(uint32_t address, int line) { return address ^ (address >> 7) % (line / 16) << 4; }
static float as_float(uint32_t bits) { float value; memcpy(&value, &bits, 4); return value; }
static uint32_t as_bits(float value) { uint32_t bits; memcpy(&bits, &value, 4); return bits; }

static float widened(uint16_t bits, bool is_bfloat) {
    if (is_bfloat) return as_float((uint32_t)bits << 16);
    const uint32_t moved = (uint32_t)(bits & 0x8000) << 16 | (bits & 0x7fff) << 13;
    return (bits & 0x7c00) == 0x7c00 ? as_float(moved | 0x7f800000) : as_float(moved) * 0x1p112f;
}

static uint32_t narrowed(uint32_t bits, bool is_bfloat) {
    const float size = fabsf(as_float(bits));
    if (isnan(size)) return 0x7fff;
    if (is_bfloat) return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    const int exponent = size < 0x1p-14f ? -14 : ilogbf(size);
    const uint32_t magnitude = size >= 65520 ? 0x7c00 : ((exponent + 14) << 10) + lrintf(ldexpf(size, 10 - exponent));
    return (bits >> 16 & 0x8000) | magnitude;
}

void narrow_pair(operand *v, int is_bfloat) { v[0] = narrowed(v[1], is_bfloat) | narrowed(v[2], is_bfloat) << 16; }
void widen_pair(operand *v) { for (int i = 0; i < 2; i++) v[i] = as_bits(widened(v[2] >> 16 * i, false)); }
void permute_bytes(operand *v) {
    const uint64_t bytes = (uint64_t)v[1] << 32 | (uint32_t)v[0];
    for (int i = 0; i < 4; i++) ((uint8_t *)v)[i] = bytes >> 8 * (v[2] >> 4 * i & 7);
}
void add_byte_products(operand *v) { for (int i = 0; i < 4; i++) v[0] += ((int8_t *)(v + 1))[i] * ((int8_t *)(v + 2))[i]; }
void pack_bytes(operand *v) { for (int i = 1; i < 3; i++) v[0] = v[0] << 8 | (uint8_t)(int)fmin(fmax((int32_t)v[i], -128), 127); }
void power_of_two(operand *v) { v[0] = as_bits(exp2f(as_float(v[1]))); }
void reciprocal(operand *v) { v[0] = as_bits(1 / as_float(v[1])); }
void load_words(operand *v, int count) { for (int i = 0; i < count; i++) v[i] = ((uint32_t *)global(v[count], 4 * count))[i]; }
void store_words(operand *v, int count) { for (int i = 0; i < count; i++) ((uint32_t *)global(v[0], 4 * count))[i] = v[1 + i]; }

void start_copy(operand *v) {
    require(threads[me].pending < MOST_COPIES, "too many copies are pending");
    const Copy copy = {local(v[0], v[2]), global(v[1], v[2]), v[2], v[3], threads[me].batch};
    memset(copy.to, 0xff, copy.bytes);
    threads[me].copies[threads[me].pending++] = copy;
}

void commit_copies(void) { threads[me].batch++; }

void wait_for_copies(operand *v) {
    int left = 0;
    for (Copy *copy = threads[me].copies; copy < threads[me].copies + threads[me].pending; copy++)
        if (copy->batch >= threads[me].batch - (int)v[0]) threads[me].copies[left++] = *copy;
        else memset(copy->to, 0, copy->bytes), memcpy(copy->to, copy->from, copy->valid);
    threads[me].pending = left;
}

// Gives every lane of the warp the words that each has posted.
static void exchange(uint32_t lanes[32][6], const operand *words, int count) {
    for (int i = 0; i < count; i++) posted[me][i] = words[i];
    warp_barrier();
    memcpy(lanes, posted[me / 32 * 32], 32 * sizeof *lanes);
    warp_barrier();
}

void from_first_lane(operand *v) { uint32_t lanes[32][6]; exchange(lanes, v + 1, 1), v[0] = lanes[0][0]; }
void from_other_lane(operand *v) { uint32_t lanes[32][6]; exchange(lanes, v, 1), v[0] = lanes[me % 32 ^ v[1]][0]; }

void load_matrices(operand *v, int count, int is_transposed) {
    uint32_t lanes[32][6];
    exchange(lanes, v + count, 1);
    for (int i = 0; i < count; i++) {
        v[i] = 0;
        for (int half = 0; half < 2; half++) {
            const int row = me % 32 / 4, column = me % 4 * 2 + half;
            const uint16_t *line = (uint16_t *)local(lanes[8 * i + (is_transposed ? column : row)][0], 16);
            v[i] |= (operand)line[is_transposed ? row : column] << 16 * half;
        }
    }
    warp_barrier();
}

// Adds the products of two rows of 32 bytes, which hold `terms` elements each.
static operand with_products(operand sum, const uint32_t a[8], const uint32_t b[8], int terms, bool is_bfloat) {
    double total = terms == 32 ? (double)(int32_t)sum : as_float(sum);
    for (int i = 0; i < terms; i++)
        if (terms == 32) total += ((const int8_t *)a)[i] * ((const int8_t *)b)[i];
        else total += (double)widened(a[i / 2] >> i % 2 * 16, is_bfloat) * widened(b[i / 2] >> i % 2 * 16, is_bfloat);
    return terms == 32 ? (uint32_t)(int64_t)total : as_bits(total);
}

static void row_in_registers(uint32_t row[8], uint32_t lanes[32][6], int number, int first, int step) {
    for (int i = 0; i < 8; i++) row[i] = lanes[number * 4 + i % 4][first + i / 4 * step];
}

void warp_product(operand *v, int terms, int is_bfloat) {
    uint32_t lanes[32][6], a[8], b[8];
    exchange(lanes, v + 4, 6);
    for (int i = 0; i < 4; i++) {
        row_in_registers(a, lanes, me % 32 / 4, i / 2, 2), row_in_registers(b, lanes, me % 4 * 2 + i % 2, 4, 1);
        v[i] = with_products(v[i], a, b, terms, is_bfloat);
    }
}

static void row_in_memory(uint32_t row[8], operand descriptor, int number, bool is_transposed) {
    const uint32_t start = (descriptor & 0x3fff) * 16, leading = (descriptor >> 16 & 0x3fff) * 16, stride = (descriptor >> 32 & 0x3fff) * 16;
    const int line = descriptor >> 62 == 2 ? 64 : 128;
    for (int i = 0; i < 16; i++) {
        const uint32_t plain = number / 8 * stride + i / 8 * leading + (is_transposed ? i % 8 * 16 + number % 8 * 2 : number % 8 * 16 + i % 8 * 2);
        const uint32_t in_lines = is_transposed ? number / 64 * leading + number % 64 * 2 + i / 8 * stride + i % 8 * 128
                                                : number / 8 * stride + number % 8 * line + i * 2;
        memcpy((byte *)row + 2 * i, local(descriptor >> 62 ? swizzled(start + in_lines, line) : start + plain, 2), 2);
    }
}

void warpgroup_product(operand *v, int columns, int terms, int is_bfloat, int a_in_registers, int a_is_transposed, int b_is_transposed) {
    const operand *operands = v + columns / 2;
    uint32_t lanes[32][6], a[2][8], b[8];
    if (a_in_registers) exchange(lanes, operands, 4);
    for (int i = 0; i < 2; i++)
        if (a_in_registers) row_in_registers(a[i], lanes, me % 32 / 4, i, 2);
        else row_in_memory(a[i], operands[0], me % 128 / 32 * 16 + me % 32 / 4 + 8 * i, a_is_transposed);
    for (int j = 0; j < columns / 4; j++) {
        row_in_memory(b, operands[a_in_registers ? 4 : 1], j / 2 * 8 + me % 4 * 2 + j % 2, b_is_transposed);
        for (int i = 0; i < 2; i++) v[j / 2 * 4 + 2 * i + j % 2] = with_products(v[j / 2 * 4 + 2 * i + j % 2], a[i], b, terms, is_bfloat);
    }
    warp_barrier();
}

typedef struct { int32_t bytes; uint16_t waiting, arrivals : 15, parity : 1; } Barrier;

static void count_at(uint32_t address, int arrivals, int bytes) {
    Barrier *barrier = (Barrier *)local(address, 8);
    barrier->waiting -= arrivals, barrier->bytes += bytes, progress++;
    if (!barrier->waiting && !barrier->bytes) barrier->waiting = barrier->arrivals, barrier->parity ^= 1;
}

void barrier_init(operand *v) { *(Barrier *)local(v[0], 8) = (Barrier){0, v[1], v[1], 0}; }
void barrier_arrive(operand *v, int expects_bytes) { count_at(v[0], 1, expects_bytes ? v[1] : 0); }
void barrier_wait(operand *v) { while (((Barrier *)local(v[0], 8))->parity == v[1]) yield(); }

typedef struct { operand address; int size, rank, shape[5], strides[5], box[5], steps[3], corners[3][2]; } Map;

void set_map_address(operand *v) { ((Map *)v[0])->address = (operand)global(v[1], 16); }

void copy_box(operand *v, int gathers) {
    const Map *map = (Map *)v[1];
    const int bytes = map->box[0] * map->size;
    int at[5], lines = 1;
    for (int axis = 0; axis < map->rank; axis++) at[axis] = v[3 + axis], lines *= axis && map->box[axis] ? map->box[axis] : 1;
    require(at[0] * map->size % 16 == 0 && v[0] % 128 == 0, "a box is misaligned");
    for (int line = 0; line < lines; line++) {
        bool inside = true;
        int64_t position = at[0];
        for (int axis = 1; axis < map->rank; axis++) {
            const int index = at[axis] + (gathers && axis < map->rank - 1 ? (int)v[2 + map->rank + axis] : 0);
            inside &= index >= 0 && index < map->shape[axis], position += (int64_t)index * map->strides[axis];
        }
        for (int i = 0; i < bytes; i++) {
            const bool exists = inside && at[0] + i / map->size >= 0 && at[0] + i / map->size < map->shape[0];
            *local(swizzled(v[0] + line * bytes + i, bytes), 1) = exists ? ((byte *)map->address)[position * map->size + i] : 0;
        }
        for (int axis = 1; axis < map->rank; axis++) {
            const bool is_spatial = gathers && axis < map->rank - 1;
            at[axis] += is_spatial ? map->steps[axis - 1] : 1;
            if (gathers ? !is_spatial || at[axis] < map->shape[axis] + map->corners[axis - 1][1] : at[axis] < (int)v[3 + axis] + map->box[axis]) break;
            at[axis] = gathers ? map->corners[axis - 1][0] : (int)v[3 + axis];
        }
    }
    count_at(v[2], 0, -bytes * lines);
}
