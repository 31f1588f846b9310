// A libamdhip64 for NVIDIA GPUs. AMD's NVIDIA back end is a header of inline functions, which
// build.sh turns into exported ones; this file replaces the few that must answer as AMD's do.
// It tests pagequilt's HIP calls against CUDA's behaviour, not AMD's.

#define hipRuntimeGetVersion backEndRuntimeGetVersion
#define hipDeviceGetAttribute backEndDeviceGetAttribute
#define hipGetDevice backEndGetDevice
#include <hip/hip_runtime_api.h>
#undef hipRuntimeGetVersion
#undef hipDeviceGetAttribute
#undef hipGetDevice

#include <dlfcn.h>

#include <cstddef>
#include <vector>

// The caller uses AMD's numbers and layouts, and here these names mean CUDA's.
static_assert(hipDeviceAttributeMemoryPoolsSupported == 88);
static_assert(hipDeviceAttributeVirtualMemoryManagementSupported == 89);
static_assert(hipDeviceAttributeWallClockRate == 10017);
static_assert(hipErrorNoDevice == 100 && hipErrorNotReady == 600);
static_assert(hipMemcpyHostToDevice == 1 && hipMemcpyDeviceToHost == 2);
static_assert(hipMemcpyDeviceToDevice == 3 && hipStreamCaptureModeRelaxed == 2);
static_assert(hipMemPoolAttrReleaseThreshold == 4 && hipMemPoolAttrReservedMemCurrent == 5);
static_assert(hipMemPoolAttrReservedMemHigh == 6 && hipHostMallocMapped == 2);
static_assert(hipEventDisableTiming == 2 && hipStreamNonBlocking == 1);
static_assert(sizeof(hipMemAllocationProp) == 32 && offsetof(hipMemAllocationProp, location) == 8);
static_assert(sizeof(hipMemPoolProps) == 88 && offsetof(hipMemPoolProps, location) == 8);
static_assert(sizeof(hipMemAccessDesc) == 12);

// NVRTC is loaded when first needed, so that any toolkit's will do. Its codes are hiprtc's.
template <typename... Arguments>
static int nvrtc(const char* name, Arguments... arguments) {
    static void* const library = []() -> void* {
        for (const char* file : {"libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so",
                                 "/usr/local/cuda/lib64/libnvrtc.so"}) {
            if (void* found = dlopen(file, RTLD_LAZY)) return found;
        }
        fputs("libamdhip64 for NVIDIA: libnvrtc is not on the library path\n", stderr);
        return nullptr;
    }();
    const int internal_error = 11;
    void* function = library ? dlsym(library, name) : nullptr;
    return function ? reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) : internal_error;
}

extern "C" {

// ROCm 7.1 is the release that imports a descriptor by value, as CUDA does.
hipError_t hipRuntimeGetVersion(int* version) {
    *version = 70100000;
    return hipSuccess;
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int device) {
    if (attribute != hipDeviceAttributeWallClockRate) {
        return backEndDeviceGetAttribute(value, attribute, device);
    }
    *value = 1000000;  // The global timer counts nanoseconds.
    return hipSuccess;
}

// On AMD every thread starts with a device. Here the calls that go to CUDA's driver interface need
// a current context, and pagequilt asks for the device before any of them.
hipError_t hipGetDevice(int* device) {
    if (hipError_t error = backEndGetDevice(device)) return error;
    CUcontext context = nullptr;
    cuCtxGetCurrent(&context);
    return context ? hipSuccess : hipSetDevice(*device);
}

int hiprtcCreateProgram(void** program, const char* source, const char* name, int count,
                        const char** headers, const char** header_names) {
    return nvrtc("nvrtcCreateProgram", program, source, name, count, headers, header_names);
}

// NVRTC does not look at the current device, and CUDA 12's default lacks system-wide atomics.
int hiprtcCompileProgram(void* program, int count, const char** given) {
    std::vector<const char*> options(given, given + count);
    options.push_back("--gpu-architecture=compute_75");
    return nvrtc("nvrtcCompileProgram", program, count + 1, options.data());
}

int hiprtcGetCodeSize(void* program, size_t* bytes) { return nvrtc("nvrtcGetPTXSize", program, bytes); }
int hiprtcGetCode(void* program, char* code) { return nvrtc("nvrtcGetPTX", program, code); }
int hiprtcDestroyProgram(void** program) { return nvrtc("nvrtcDestroyProgram", program); }
}
