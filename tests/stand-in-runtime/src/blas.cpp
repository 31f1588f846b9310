// Enough of cuBLAS for PyTorch to take its workspaces and its products' memory. Nothing is computed.

#define DOES_NOTHING(name) \
  int name() { return 0; }

extern "C" {

int cublasCreate_v2(void** handle) {
  *handle = new char;
  return 0;
}

int cublasDestroy_v2(char* handle) {
  delete handle;
  return 0;
}

int cublasGetMathMode(void*, int* mode) { return *mode = 0; }

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*,
                                   int* found) {
  *found = 1;
  return 0;
}

DOES_NOTHING(cublasSetMathMode)
DOES_NOTHING(cublasSetPointerMode_v2)
DOES_NOTHING(cublasSetSmCountTarget)
DOES_NOTHING(cublasSetStream_v2)
DOES_NOTHING(cublasSetWorkspace_v2)
DOES_NOTHING(cublasGemmEx)
DOES_NOTHING(cublasGemmStridedBatchedEx)
DOES_NOTHING(cublasLtMatmul)
DOES_NOTHING(cublasSgemm_v2)
DOES_NOTHING(cublasSgemmEx)
DOES_NOTHING(cublasSgemmStridedBatched)
DOES_NOTHING(cublasSgemv_v2)

}  // extern "C"
