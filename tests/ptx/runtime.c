/* Runs the threads of a translated kernel, block by block, and checks every access to memory.
 *
 * A thread runs until it must wait for others. Memory is one arena, with a record beside each byte: whether it is
 * allocated and written, and who last wrote and read it. Two accesses race if one of them is a plain write and no
 * barrier lies between them. */
#include <stdio.h>
#include <stdlib.h>

#include "thread.h"

enum { FREE, UNWRITTEN, WRITTEN };
enum { SECTOR = 32, SHARED_BYTES = 16384, MOST_THREADS = 1024 };

typedef struct {
    uint32_t thread; /* counted through the grid */
    uint32_t time;   /* 0 for never */
} Access;

typedef struct {
    Access write, read, atomic;
} History;

typedef struct {
    char *memory;
    uint64_t size;
    uint8_t *states;
    History *histories;
    uint32_t *sector_times;
    uint64_t backwards;               /* the order of the blocks and of their threads */
    uint64_t is_doomed;               /* its results will be dropped, so it may race, and read rubbish */
    uint64_t watched, watched_size;   /* a tensor whose loads are counted */
    uint64_t sectors, loaded, loaded_wide;
    uint64_t doubles, longest_walk;   /* instructions in float64, and the most accesses of one thread */
    char error[256];
} Machine;

static Machine *machine;
static uint32_t now = 1, launch_time, block_time, barrier_time, block_first, block_size;
static _Alignas(16) char shared[SHARED_BYTES];
static uint8_t shared_states[SHARED_BYTES];
static History shared_histories[SHARED_BYTES];
static Thread threads[MOST_THREADS];

static void *fail(const Thread *t, const char *what) {
    static _Alignas(16) char nowhere[16];
    if (!machine->error[0])
        snprintf(machine->error, sizeof machine->error, "%s, by thread %u of block %u", what, t->number, t->block);
    return nowhere;
}

static int races(const Thread *t, Access earlier, uint32_t since) {
    uint32_t other = earlier.thread - block_first;
    if (machine->is_doomed || earlier.time < since || other == t->number) return 0;
    if (other >= block_size) return 1;
    if (earlier.time < barrier_time) return 0;
    int in_team = other / WARP == t->number / WARP && (t->synced_mask >> other % WARP & 1);
    return !(in_team && earlier.time < t->synced_time);
}

static void count(uint64_t offset, uint64_t address, int size, int how) {
    if (machine->sector_times[offset / SECTOR] != block_time) machine->sectors++;
    machine->sector_times[offset / SECTOR] = block_time;
    if (how == READ && address - machine->watched < machine->watched_size) {
        machine->loaded += size;
        machine->loaded_wide += size == 16 ? size : 0;
    }
}

static void *touch(Thread *t, int is_shared, uint64_t address, int size, int how) {
    uint64_t offset = is_shared ? address : address - (uint64_t)machine->memory;
    if (offset >= (is_shared ? SHARED_BYTES : machine->size) - size) return fail(t, "an access out of bounds");
    if (address % size) return fail(t, "a misaligned access");
    uint8_t *states = (is_shared ? shared_states : machine->states) + offset;
    History *histories = (is_shared ? shared_histories : machine->histories) + offset;
    uint32_t since = is_shared ? block_time : launch_time;
    Access access = {block_first + t->number, now};
    for (int k = 0; k < size; k++) {
        History *h = histories + k;
        if (states[k] == FREE) return fail(t, "an access out of bounds");
        if (states[k] == UNWRITTEN && machine->is_doomed && !is_shared) ((char *)address)[k] = 0x3F;
        else if (states[k] == UNWRITTEN && how != WRITE) return fail(t, "a read of unwritten memory");
        if (races(t, h->write, since) || (how != READ && races(t, h->read, since)) ||
            (how != ATOMIC && races(t, h->atomic, since)))
            return fail(t, "a race");
        if (how == WRITE) h->write = access, states[k] = WRITTEN;
        else if (how == ATOMIC) h->atomic = access;
        else if (!races(t, h->read, since)) h->read = access; /* else the earlier read is the one to remember */
    }
    if (!is_shared) count(offset, address, size, how);
    if (!is_shared && ++t->accesses > machine->longest_walk) machine->longest_walk = t->accesses;
    return is_shared ? shared + offset : (void *)address;
}

/* The cell in which kernels note a bad item is written by any of them, on purpose. */
static void *locate(Thread *t, int is_shared, uint64_t address, int size, int how) {
    return !is_shared && address == t->parameters[1] ? (void *)address : touch(t, is_shared, address, size, how);
}

/* Let the threads of `t`'s mask go on, if all of them have come to the same kind of wait. */
static int meet_in_warp(Thread *t) {
    Thread *warp = threads + t->number / WARP * WARP;
    uint32_t mask = t->mask;
    int kind = t->waits;
    if (!(mask >> t->number % WARP & 1)) return fail(t, "a mask that lacks its own thread"), 0;
    for (int lane = 0; lane < WARP; lane++)
        if (mask >> lane & 1 && (warp + lane >= threads + block_size || warp[lane].waits != kind || warp[lane].mask != mask))
            return 0;
    now++;
    for (Thread *member = warp; member < warp + WARP; member++) {
        if (!(mask >> (member - warp) & 1)) continue;
        member->received = 0;
        if (kind == SHUFFLE && !(mask >> member->source % WARP & 1)) fail(member, "a shuffle from outside its mask");
        if (kind == SHUFFLE) member->received = warp[member->source % WARP].offered;
        for (int lane = 0; kind == MATCH && lane < WARP; lane++)
            member->received |= (uint64_t)(mask >> lane & 1 && warp[lane].offered == member->offered) << lane;
        if (kind == WARP_BARRIER) member->synced_mask = mask, member->synced_time = now;
        member->waits = RUNS;
    }
    return 1;
}

static int meet_in_block(void) {
    for (uint32_t k = 0; k < block_size; k++)
        if (threads[k].waits != BLOCK_BARRIER) return 0;
    barrier_time = ++now;
    for (uint32_t k = 0; k < block_size; k++) threads[k].waits = RUNS;
    return 1;
}

static void run_block(void (*kernel)(Thread *)) {
    for (uint32_t left = block_size, moved = 1; left && !machine->error[0]; moved = meet_in_block()) {
        for (uint32_t k = 0; k < block_size; k++) {
            Thread *t = threads + (machine->backwards ? block_size - 1 - k : k);
            if (t->waits == RUNS) kernel(t), moved = 1, left -= t->waits == DONE;
            if (t->waits >= WARP_BARRIER) moved |= meet_in_warp(t);
        }
        if (!moved) fail(threads, "a wait that never ends");
    }
}

void launch(Machine *on, void (*kernel)(Thread *), int registers, uint32_t blocks, uint32_t x, uint32_t y, uint64_t *parameters) {
    machine = on, launch_time = ++now, block_size = x * y;
    Register *room = calloc((size_t)block_size * registers, sizeof *room);
    for (uint32_t b = 0; b < blocks && !machine->error[0]; b++) {
        uint32_t block = machine->backwards ? blocks - 1 - b : b;
        barrier_time = block_time = ++now, block_first = block * block_size;
        memset(shared_states, UNWRITTEN, sizeof shared_states);
        for (uint32_t k = 0; k < block_size; k++)
            threads[k] = (Thread){.r = room + (size_t)k * registers, .parameters = parameters, .locate = locate,
                                  .number = k, .block = block, .blocks = blocks, .x = x, .y = y};
        run_block(kernel);
        for (uint32_t k = 0; k < block_size; k++) machine->doubles += threads[k].doubles;
    }
    free(room);
}
