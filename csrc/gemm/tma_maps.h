// The second argument of Hopper's kernels: their TMA descriptors. launch/dispatch.cu makes them.
#pragma once

#include <cuda.h>

#include "gemm/params.h"

namespace humming {

// Packed weights need no descriptor, since a stage of them is contiguous.
struct PackedTmaMaps {
  CUtensorMap x;
};

struct MarlinTmaMaps {
  CUtensorMap x, planes[kMarlinPlanes];
};

struct SsTmaMaps {
  CUtensorMap x, y;
};

struct GemvTmaMaps {
  CUtensorMap planes[kGemvPlanes];
};

}  // namespace humming
