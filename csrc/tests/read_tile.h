// Runs a dequantizer of the packed layout on the emulator.
#pragma once

#include <vector>

#include "quant/format.h"

namespace humming {

// What a kernel with this row of kCodecs multiplies by: the packed tile's [64][128] weights, but for the rows' factors.
// `largest_scales` is the row table of that name.
std::vector<double> read_tile(int codec, const Format& format, const std::vector<uint32_t>& words,
                              const float* largest_scales);

}  // namespace humming
