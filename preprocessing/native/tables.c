/* One table of kernels for each instruction set. A set that has no version of a kernel names a slower set's. */
#include "kernels.h"

#if HAVE_AVX2
#include <cpuid.h>
#endif

static const Kernels PORTABLE_KERNELS = {
    "portable", resize_height_portable, resize_width_portable, patchify_portable, to_planes_portable, reduce_portable,
    resize_floats_portable, unfilter_portable, flatten_portable, tone_map_portable,
};

#if HAVE_AVX2

static const Kernels AVX2_KERNELS = {
    "avx2", resize_height_avx2, resize_width_avx2, patchify_avx2, to_planes_avx2, reduce_avx2, resize_floats_avx2,
    unfilter_avx2, flatten_avx2, tone_map_avx2,
};

static const Kernels AVX512_KERNELS = {
    "avx512", resize_height_avx512, resize_width_avx512, patchify_avx2, to_planes_avx512, reduce_avx2,
    resize_floats_avx2, unfilter_avx2, flatten_avx2, tone_map_avx2,
};

/* VBMI also leaves out the processors before Ice Lake, which slow their clocks for 512-bit work. */
static bool has_avx512(void) {
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512vnni");
}

static bool has_avx2(void) {
    unsigned int eax, ebx, ecx, edx;
    return __builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C) &&
           (ecx & bit_FMA);
}

#endif

#if HAVE_NEON
static const Kernels NEON_KERNELS = {
    "neon", resize_height_neon, resize_width_neon, patchify_neon, to_planes_neon, reduce_portable,
    resize_floats_portable, unfilter_portable, flatten_portable, tone_map_portable,
};
#endif

int find_tables(const Kernels *tables[MAX_TABLES]) {
    int count = 0;
    tables[count++] = &PORTABLE_KERNELS;
#if HAVE_AVX2
    if (has_avx2()) tables[count++] = &AVX2_KERNELS;
    if (has_avx2() && has_avx512()) tables[count++] = &AVX512_KERNELS;
#elif HAVE_NEON
    tables[count++] = &NEON_KERNELS;
#endif
    return count;
}
