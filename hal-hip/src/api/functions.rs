/// Passes the declaration of every HIP function that this crate calls to the macro `$then`.
macro_rules! with_functions {
    ($then:ident) => {
        $then! {
            hipRuntimeGetVersion(*mut c_int);
            hipGetLastError();
            hipGetDeviceCount(*mut c_int);
            hipGetDevice(*mut c_int);
            hipSetDevice(c_int);
            hipDeviceGetName(*mut c_char, c_int, hipDevice_t);
            hipDeviceGetAttribute(*mut c_int, hipDeviceAttribute_t, c_int);
            hipDeviceTotalMem(*mut usize, hipDevice_t);
            hipDeviceCanAccessPeer(*mut c_int, c_int, c_int);
            hipDeviceSynchronize();
            hipThreadExchangeStreamCaptureMode(*mut hipStreamCaptureMode);
            hipMemGetInfo(*mut usize, *mut usize);

            hipMemGetAllocationGranularity(
                *mut usize, *const hipMemAllocationProp, hipMemAllocationGranularity_flags
            );
            hipMemAddressReserve(*mut *mut c_void, usize, usize, *mut c_void, c_ulonglong);
            hipMemAddressFree(*mut c_void, usize);
            hipMemCreate(
                *mut hipMemGenericAllocationHandle_t, usize, *const hipMemAllocationProp,
                c_ulonglong
            );
            hipMemRelease(hipMemGenericAllocationHandle_t);
            hipMemMap(*mut c_void, usize, usize, hipMemGenericAllocationHandle_t, c_ulonglong);
            hipMemSetAccess(*mut c_void, usize, *const hipMemAccessDesc, usize);
            hipMemUnmap(*mut c_void, usize);
            hipMemExportToShareableHandle(
                *mut c_void, hipMemGenericAllocationHandle_t, hipMemAllocationHandleType,
                c_ulonglong
            );
            hipMemImportFromShareableHandle(
                *mut hipMemGenericAllocationHandle_t, *mut c_void, hipMemAllocationHandleType
            );

            hipMalloc(*mut *mut c_void, usize);
            hipFree(*mut c_void);
            hipHostMalloc(*mut *mut c_void, usize, c_uint);
            hipHostFree(*mut c_void);
            hipMemPoolCreate(*mut hipMemPool_t, *const hipMemPoolProps);
            hipMemPoolDestroy(hipMemPool_t);
            hipMemPoolSetAttribute(hipMemPool_t, hipMemPoolAttr, *mut c_void);
            hipMemPoolGetAttribute(hipMemPool_t, hipMemPoolAttr, *mut c_void);
            hipMemPoolTrimTo(hipMemPool_t, usize);
            hipMallocFromPoolAsync(*mut *mut c_void, usize, hipMemPool_t, hipStream_t);
            hipFreeAsync(*mut c_void, hipStream_t);

            hipStreamCreateWithFlags(*mut hipStream_t, c_uint);
            hipStreamDestroy(hipStream_t);
            hipStreamIsCapturing(hipStream_t, *mut hipStreamCaptureStatus);
            hipStreamQuery(hipStream_t);
            hipStreamSynchronize(hipStream_t);
            hipStreamWaitEvent(hipStream_t, hipEvent_t, c_uint);
            hipEventCreateWithFlags(*mut hipEvent_t, c_uint);
            hipEventDestroy(hipEvent_t);
            hipEventRecord(hipEvent_t, hipStream_t);
            hipEventQuery(hipEvent_t);
            hipEventSynchronize(hipEvent_t);

            hipMemsetD8Async(hipDeviceptr_t, c_uchar, usize, hipStream_t);
            hipMemsetD32Async(hipDeviceptr_t, c_int, usize, hipStream_t);
            hipMemcpyAsync(*mut c_void, *const c_void, usize, hipMemcpyKind, hipStream_t);

            hipStreamBeginCapture(hipStream_t, hipStreamCaptureMode);
            hipStreamEndCapture(hipStream_t, *mut hipGraph_t);
            hipGraphInstantiateWithFlags(*mut hipGraphExec_t, hipGraph_t, c_ulonglong);
            hipGraphLaunch(hipGraphExec_t, hipStream_t);
            hipGraphDestroy(hipGraph_t);
            hipGraphExecDestroy(hipGraphExec_t);

            hipModuleLoadData(*mut hipModule_t, *const c_void);
            hipModuleGetFunction(*mut hipFunction_t, hipModule_t, *const c_char);
            hipModuleUnload(hipModule_t);
            hipModuleLaunchKernel(
                hipFunction_t, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, hipStream_t,
                *mut *mut c_void, *mut *mut c_void
            );
        }
    };
}
pub(super) use with_functions;
