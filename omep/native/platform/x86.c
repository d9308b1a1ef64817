/* The features of an x86 CPU, which it tells alike on every system. */
#include <cpuid.h>

bool system_cpu_has(const char *feature) {
  enum { EAX, EBX, ECX, EDX };
  /* The register states that the system must save, without which an instruction faults. */
  enum { NO_STATE = 0, YMM_STATE = 0x06, ZMM_STATE = 0xE6 };
  static const struct {
    const char *name;
    unsigned leaf, subleaf, word, bit, state;
  } features[] = {
      {"ssse3", 1, 0, ECX, 9, NO_STATE},        {"sse4.1", 1, 0, ECX, 19, NO_STATE},
      {"sse4.2", 1, 0, ECX, 20, NO_STATE},      {"avx", 1, 0, ECX, 28, YMM_STATE},
      {"fma", 1, 0, ECX, 12, YMM_STATE},        {"f16c", 1, 0, ECX, 29, YMM_STATE},
      {"bmi", 7, 0, EBX, 3, NO_STATE},          {"bmi2", 7, 0, EBX, 8, NO_STATE},
      {"avx2", 7, 0, EBX, 5, YMM_STATE},        {"avxvnni", 7, 1, EAX, 4, YMM_STATE},
      {"avx512f", 7, 0, EBX, 16, ZMM_STATE},    {"avx512dq", 7, 0, EBX, 17, ZMM_STATE},
      {"avx512bw", 7, 0, EBX, 30, ZMM_STATE},   {"avx512vl", 7, 0, EBX, 31, ZMM_STATE},
      {"avx512vnni", 7, 0, ECX, 11, ZMM_STATE}, {"avx512bf16", 7, 1, EAX, 5, ZMM_STATE},
  };
  size_t i = 0, count = sizeof features / sizeof *features;
  while (i < count && strcmp(features[i].name, feature)) i++;
  unsigned r[4], saved = 0, high;
  if (i == count || !__get_cpuid(1, &r[EAX], &r[EBX], &r[ECX], &r[EDX])) return false;
  if (r[ECX] & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
  return (saved & features[i].state) == features[i].state &&
         __get_cpuid_count(features[i].leaf, features[i].subleaf, &r[EAX], &r[EBX], &r[ECX],
                           &r[EDX]) &&
         r[features[i].word] >> features[i].bit & 1;
}
