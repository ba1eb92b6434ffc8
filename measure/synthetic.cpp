#include "measure/synthetic.h"

#include <numbers>

#include "common/random.h"
#include "kernels/cpu/stored_rows.h"

namespace sfi {
namespace {

constexpr int64_t kNoiseRows = 1 << 15;  // many times those of a list
constexpr int64_t kAlignedRows = 4;      // so many rows of any type are a multiple of 16 bytes

}  // namespace

std::vector<Bf16> synthetic_rows(const HeadShape& heads, int64_t num_rows) {
  std::vector<Bf16> rows(num_rows * heads.kv_row_size());
  std::vector<float> elements(heads.head_dim);
  uint64_t index = 0;
  for (int64_t row = 0; row < num_rows; ++row) {
    for (float& element : elements)
      element = static_cast<float>((2 * random_unit(0, index++) - 1) * std::numbers::sqrt3);
    cpu::store_row(heads, elements.data(), cpu::sum_of_squares(elements.data(), heads.head_dim),
                   &rows[row * heads.kv_row_size()]);
  }
  return rows;
}

// Copying from a random place in one stretch of noise is far quicker than drawing each value. Each
// move takes all of a list's keys, and its values, as one long row.
void SyntheticPages::fill(const PagePool& pool, int64_t offset, int32_t first_position) {
  if (noise_.span().empty()) noise_.assign(synthetic_rows(heads_, kNoiseRows));
  const PageLayout& layout = pool.layout();
  std::vector<KvMove> moves;
  for (int64_t list = 0; list < layout.num_lists(); ++list) {
    const auto first_row = static_cast<int64_t>(random_bits(random_bits(1, first_position), list) %
                                                (kNoiseRows - 2 * kPageTokens));
    moves.push_back({first_row / kAlignedRows * kAlignedRows * layout.row_size,
                     offset + layout.row_offset(list, 0)});
  }
  device_.copy_kv({kPageTokens * layout.row_size, KvRows::paged(noise_.span(), layout.row_size),
                   pool.layer(0), moves_.assign(moves)});
}

}  // namespace sfi
