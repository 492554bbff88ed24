// The private operators through which Python learns the sizes of the packed layout, so that it holds no copy of them.
#include "quant/layout.h"

#include <tuple>

#include "bindings/arguments.h"

namespace humming {
namespace {

// The rows and columns of a packed weight tile, the number of row tables, and the range of scales that can be folded.
std::tuple<int64_t, int64_t, int64_t, int64_t> layout_constants() {
  return {kBlockRows, kBlockK, kRowTables, kFoldRange};
}

// The int32 words of one packed weight tile.
int64_t tile_words(int64_t format) { return tile_layout(Format::decode(format)).bytes() / 4; }

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(humming, library) {
  library.def("_layout_constants() -> (int, int, int, int)");
  library.def("_tile_words(int format) -> int");
}
STABLE_TORCH_LIBRARY_IMPL(humming, CompositeExplicitAutograd, library) {
  library.impl("_layout_constants", TORCH_BOX(&layout_constants));
  library.impl("_tile_words", TORCH_BOX(&tile_words));
}

}  // namespace humming
