// Keeps the queue busy for ROUNDS dependent multiplications, while the host enqueues the work that is to be timed.
kernel void delay(global uint *sink, const Sizes sizes) {
    uint state = ROUNDS;
    for (int i = 0; i < ROUNDS; i++) state = state * state + 1u;
    *sink = state;
}
