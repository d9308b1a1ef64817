/* ZIP's CRC-32, for code, and the 64-bit XXH3 with its default secret and seed, for weights. */

/* Eight bytes at a step. Making the tables takes a few microseconds, so none is kept. */
static uint32_t crc32_of(byte_range bytes) {
  uint32_t table[8][256];
  for (uint32_t byte = 0; byte < 256; byte++) {
    uint32_t rest = byte;
    for (int bit = 0; bit < 8; bit++) rest = rest >> 1 ^ (rest & 1 ? 0xEDB88320u : 0);
    table[0][byte] = rest;
  }
  for (int row = 1; row < 8; row++)
    for (int byte = 0; byte < 256; byte++)
      table[row][byte] = table[row - 1][byte] >> 8 ^ table[0][table[row - 1][byte] & 255];
  uint32_t crc = ~0u;
  size_t at = 0;
  for (; bytes.size - at >= 8; at += 8) {
    uint64_t word = le64(bytes.data + at) ^ crc;
    crc = 0;
    for (int i = 0; i < 8; i++) crc ^= table[7 - i][word >> 8 * i & 255];
  }
  for (; at < bytes.size; at++) crc = crc >> 8 ^ table[0][(crc ^ bytes.data[at]) & 255];
  return ~crc;
}

static const uint64_t PRIME32[] = {0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D};
static const uint64_t PRIME64[] = {0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9,
                                   0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5};
static const uint8_t SECRET[] =
    "\xb8\xfe\x6c\x39\x23\xa4\x4b\xbe\x7c\x01\x81\x2c\xf7\x21\xad\x1c\xde\xd4\x6d\xe9\x83\x90\x97"
    "\xdb\x72\x40\xa4\xa4\xb7\xb3\x67\x1f\xcb\x79\xe6\x4e\xcc\xc0\xe5\x78\x82\x5a\xd0\x7d\xcc\xff"
    "\x72\x21\xb8\x08\x46\x74\xf7\x43\x24\x8e\xe0\x35\x90\xe6\x81\x3a\x26\x4c\x3c\x28\x52\xbb\x91"
    "\xc3\x00\xcb\x88\xd0\x65\x8b\x1b\x53\x2e\xa3\x71\x64\x48\x97\xa2\x0d\xf9\x4e\x38\x19\xef\x46"
    "\xa9\xde\xac\xd8\xa8\xfa\x76\x3f\xe3\x9c\x34\x3f\xf9\xdc\xbb\xc7\xc7\x0b\x4f\x1d\x8a\x51\xe0"
    "\x4b\xcd\xb4\x59\x31\xc8\x9f\x7e\xc9\xd9\x78\x73\x64\xea\xc5\xac\x83\x34\xd3\xeb\xc3\xc5\x81"
    "\xa0\xff\xfa\x13\x63\xeb\x17\x0d\xdd\x51\xb7\xf0\xda\x49\xd3\x16\x55\x26\x29\xd4\x68\x9e\x2b"
    "\x16\xbe\x58\x7d\x47\xa1\xfc\x8f\xf8\xb8\xd1\x7a\xd0\x31\xce\x45\xcb\x3a\x8f\x95\x16\x04\x28"
    "\xaf\xd7\xfb\xca\xbb\x4b\x40\x7e";

static uint64_t secret_pair(size_t at) { return le64(SECRET + at) ^ le64(SECRET + at + 8); }
static uint64_t rotate_left(uint64_t x, int bits) { return x << bits | x >> (64 - bits); }

static uint64_t folded_product(uint64_t a, uint64_t b) {
  unsigned __int128 product = (unsigned __int128)a * b;
  return (uint64_t)product ^ (uint64_t)(product >> 64);
}

static uint64_t avalanche(uint64_t x) {
  x = (x ^ x >> 37) * 0x165667919E3779F9;
  return x ^ x >> 32;
}

static uint64_t xxh3_up_to_16(const uint8_t *p, size_t size) {
  if (size > 8) {
    uint64_t low = le64(p) ^ secret_pair(24), high = le64(p + size - 8) ^ secret_pair(40);
    return avalanche(size + __builtin_bswap64(low) + high + folded_product(low, high));
  }
  if (size >= 4) {
    const uint64_t prime = 0x9FB21C651E98DF25;
    uint64_t x = ((uint64_t)le32(p) << 32 | le32(p + size - 4)) ^ secret_pair(8);
    x = (x ^ rotate_left(x, 49) ^ rotate_left(x, 24)) * prime;
    x = (x ^ ((x >> 35) + size)) * prime;
    return x ^ x >> 28;
  }
  uint64_t x = secret_pair(56);
  if (size) {
    x = (uint64_t)p[size / 2] << 24 | (uint64_t)p[0] << 16 | size << 8 | p[size - 1];
    x ^= le32(SECRET) ^ le32(SECRET + 4);
  }
  x = (x ^ x >> 33) * PRIME64[1];
  x = (x ^ x >> 29) * PRIME64[2];
  return x ^ x >> 32;
}

static uint64_t mix_16(const uint8_t *p, size_t secret) {
  return folded_product(le64(p) ^ le64(SECRET + secret), le64(p + 8) ^ le64(SECRET + secret + 8));
}

static uint64_t xxh3_up_to_240(const uint8_t *p, size_t size) {
  uint64_t sum = size * PRIME64[0];
  if (size <= 128) {
    for (size_t i = 0; 32 * i < size; i++)
      sum += mix_16(p + 16 * i, 32 * i) + mix_16(p + size - 16 * (i + 1), 32 * i + 16);
    return avalanche(sum);
  }
  for (size_t at = 0; at < 128; at += 16) sum += mix_16(p + at, at);
  sum = avalanche(sum);
  for (size_t at = 128; at + 16 <= size; at += 16) sum += mix_16(p + at, at - 125);
  return avalanche(sum + mix_16(p + size - 16, 119));
}

typedef uint64_t word_pair __attribute__((vector_size(16)));

static word_pair pair_at(const uint8_t *p) { return (word_pair){le64(p), le64(p + 8)}; }

__attribute__((always_inline)) static inline void add_stripe(word_pair sums[4], const uint8_t *p,
                                                             const uint8_t *secret) {
  for (int i = 0; i < 4; i++) {
    word_pair words = pair_at(p + 16 * i), keyed = words ^ pair_at(secret + 16 * i);
    sums[i] += (word_pair){words[1], words[0]} + (keyed & 0xFFFFFFFF) * (keyed >> 32);
  }
}

/* Called after each PIECE_BYTES, so that a weight in a file never takes much memory. */
typedef void after_piece(const void *argument);
#define PIECE_BYTES ((size_t)16 << 20)

static uint64_t xxh3_of(byte_range bytes, after_piece *pause, const void *argument) {
  const uint8_t *p = bytes.data;
  const size_t size = bytes.size;
  if (size <= 16) return xxh3_up_to_16(p, size);
  if (size <= 240) return xxh3_up_to_240(p, size);
  word_pair sums[4] = {{PRIME32[2], PRIME64[0]},
                       {PRIME64[1], PRIME64[2]},
                       {PRIME64[3], PRIME32[1]},
                       {PRIME64[4], PRIME32[0]}};
  for (size_t stripe = 0; stripe < (size - 1) / 64; stripe++) {
    add_stripe(sums, p + 64 * stripe, SECRET + 8 * (stripe % 16));
    if (stripe % 16 != 15) continue;
    for (int i = 0; i < 4; i++)
      sums[i] = (sums[i] ^ sums[i] >> 47 ^ pair_at(SECRET + 128 + 16 * i)) * PRIME32[0];
    if (pause && (stripe + 1) % (PIECE_BYTES / 64) == 0) pause(argument);
  }
  add_stripe(sums, p + size - 64, SECRET + 121);
  uint64_t sum = size * PRIME64[0];
  for (int i = 0; i < 4; i++) {
    word_pair keyed = sums[i] ^ pair_at(SECRET + 11 + 16 * i);
    sum += folded_product(keyed[0], keyed[1]);
  }
  return avalanche(sum);
}
