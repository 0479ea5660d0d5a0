// A cast to E4M3, and the few lines that let samebits judge it:
//
//   cc -O2 demos/cast.c -o cast && samebits judge cast -- ./cast
//
// Compile it with -DTIES_AWAY to see a bug named.
#include <stdint.h>
#include <stdio.h>
#include <string.h>

static uint8_t to_e4m3(float x) {
    uint32_t bits;
    memcpy(&bits, &x, 4);
    const uint8_t sign = bits >> 24 & 0x80;
    const int exponent = (int)(bits >> 23 & 0xFF) - 127;
    if (x != x) return 0x7F;
    if (exponent < -10) return sign;

    // Below 2^-6, fewer than four bits of the significand stay.
    const int dropped = exponent < -6 ? 14 - exponent : 20;
    const uint32_t significand = (bits & 0x7FFFFF) | 0x800000, half = 1u << (dropped - 1);
#ifdef TIES_AWAY
    const uint32_t kept = (significand + half) >> dropped;
#else
    const uint32_t kept = (significand + half - 1 + (significand >> dropped & 1)) >> dropped;
#endif
    const uint32_t code = (exponent < -6 ? 0 : 8 * (exponent + 6)) + kept;
    return sign | (code < 0x7E ? code : 0x7E);
}

int main(void) {
    uint32_t header[4];  // The version, and up to three sizes.
    while (fread(header, sizeof header, 1, stdin) == 1) {
        float x;
        if (header[0] != 1) return 1;
        for (uint32_t i = 0; i < header[1] && fread(&x, sizeof x, 1, stdin) == 1; ++i) putchar(to_e4m3(x));
    }
    return 0;
}
