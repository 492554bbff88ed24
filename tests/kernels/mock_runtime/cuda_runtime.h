// What csrc/common/launch.cuh needs of the CUDA runtime, for a GPU that the test describes.
#pragma once

#include <cstddef>

enum cudaError_t { cudaSuccess, cudaErrorNoKernelImageForDevice, cudaErrorLaunchOutOfResources };
enum cudaDeviceAttr {
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrComputeCapabilityMinor,
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxSharedMemoryPerMultiprocessor,
  cudaDevAttrReservedSharedMemoryPerBlock,
  cudaDevAttrMemoryClockRate,
  cudaDevAttrGlobalMemoryBusWidth,
};
enum { cudaFuncAttributeMaxDynamicSharedMemorySize, cudaFuncAttributePreferredSharedMemoryCarveout, cudaEnableDefault };
enum { cudaLaunchAttributeProgrammaticStreamSerialization, cudaLaunchAttributeClusterDimension };

inline int attributes[7];  // the last two stay zero
inline int code_arch;      // or 0 if the library has no code for this GPU
inline cudaError_t last_error;

using cudaStream_t = void*;

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

struct cudaFuncAttributes {
  int ptxVersion;
};

struct cudaLaunchAttribute {
  int id;
  struct {
    int programmaticStreamSerializationAllowed;
    dim3 clusterDim;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorNoKernelImageForDevice ? "no kernel image" : "too many resources";
}

inline cudaError_t cudaGetLastError() {
  const cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  *value = attributes[which];
  return cudaSuccess;
}

inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* built, const void*) {
  built->ptxVersion = code_arch;
  return code_arch ? cudaSuccess : last_error = cudaErrorNoKernelImageForDevice;
}

inline cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
  return config->blockDim.x <= 1024 ? cudaSuccess : last_error = cudaErrorLaunchOutOfResources;
}

// A stream is the address of one of these.
struct MockStream {
  int most_cluster_ctas;  // If it is 0, the query fails.
  bool is_capturing;
  int queries;
};
inline MockStream default_stream;
inline MockStream& mock(cudaStream_t stream) { return stream ? *static_cast<MockStream*>(stream) : default_stream; }

enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };

inline cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatus(mock(stream).is_capturing);
  return cudaSuccess;
}

inline cudaError_t cudaOccupancyMaxPotentialClusterSize(int* most, const void*, const cudaLaunchConfig_t* config) {
  ++mock(config->stream).queries;
  *most = mock(config->stream).most_cluster_ctas;
  return *most ? cudaSuccess : last_error = cudaErrorLaunchOutOfResources;
}

inline cudaError_t cudaFuncSetAttribute(const void*, int, int) { return cudaSuccess; }
cudaError_t cudaGetDriverEntryPointByVersion(const char*, void**, unsigned, int);
cudaError_t cudaSetDevice(int);
