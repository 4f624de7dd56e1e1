/* What a translated kernel and the runtime share. */
#include <stdint.h>
#include <string.h>

enum { WARP = 32 };
enum { READ, WRITE, ATOMIC };
enum { RUNS, DONE, BLOCK_BARRIER, WARP_BARRIER, SHUFFLE, MATCH };

typedef union {
    uint64_t u64; uint32_t u32; uint16_t u16; uint8_t u8, pred;
    int64_t s64; int32_t s32; int16_t s16; int8_t s8;
    double f64; float f32;
} Register;

typedef struct Thread {
    Register *r;
    const uint64_t *parameters;
    void *(*locate)(struct Thread *, int is_shared, uint64_t address, int size, int how);
    void *resume;                      /* the label at which it goes on */
    uint32_t number, block, blocks, x, y;
    int waits;
    uint32_t mask, source;             /* of the warp operation that it waits for */
    uint64_t offered, received;
    uint32_t synced_mask, synced_time; /* of its last warp barrier */
    uint64_t accesses, doubles;
} Thread;
