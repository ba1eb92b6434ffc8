// Matrix products with the weights as they are stored, so that ranks can share their mapping.
//
// A few rows stream the weights past themselves (GEMV). Many rows are packed into panels, a row to
// a column, and blocks of weights are broadcast against those (GEMM).
#include <array>
#include <span>
#include <vector>

#include "common/range.h"
#include "kernels/cpu/row_math.h"
#include "kernels/cpu/tuned.h"

namespace sfi::cpu {
namespace {

constexpr int64_t kDotOutputs = 4096;    // weight rows between stores of results
constexpr int64_t kPanelOutputs = 48;    // weight rows of one task
constexpr int64_t kPanelFloats = 16384;  // of a panel at a time
constexpr int64_t kMaxPackedRows = 512;

// Consecutive outputs of one projection; with Combine::gate, of both.
struct Block {
  const Projection* projection;
  int64_t first, count;
  int64_t output_column;

  Block part(int64_t offset, int64_t size) const {
    return {projection, first + offset, size, output_column + offset};
  }
};

// A block's results for some rows of input, in any layout.
struct Tile {
  Block block;
  float* data;
  int64_t first_row, num_rows;
  int64_t row_stride, output_stride;
};

int64_t num_operands(const LinearArgs& args) { return args.combine == Combine::gate ? 2 : 1; }

std::vector<Block> cut_blocks(const LinearArgs& args, int64_t size) {
  std::vector<Block> blocks;
  int64_t column = 0;
  for (size_t i = 0; i < args.projections.size(); i += num_operands(args)) {
    const int64_t outputs = args.projections[i].matrix.rows;
    for (int64_t first = 0; first < outputs; first += size) {
      blocks.push_back(
          {&args.projections[i], first, std::min(size, outputs - first), column + first});
    }
    column += outputs;
  }
  return blocks;
}

const void* element_address(const Weight& matrix, int64_t row, int64_t column) {
  return static_cast<const std::byte*>(matrix.data.get()) +
         size_of(matrix.type, row * matrix.columns + column);
}

const float* input_row(const LinearArgs& args, int64_t row, float* room) {
  if (args.norm == nullptr) return row_of(args.input, row);
  apply_norm(*args.norm, row_of(args.input, row), room);
  return room;
}

void scale_outputs(const float* scales, const Tile& tile, float* data) {
  for (int64_t i = 0; i < tile.block.count; ++i) {
    const float scale = scales[tile.block.first + i];
    for (int64_t row = 0; row < tile.num_rows; ++row)
      data[row * tile.row_stride + i * tile.output_stride] *= scale;
  }
}

void add_bias(const Weight& bias, const Tile& tile, float* data) {
  with_elements(bias.type, bias.data.get(), [&](const auto* elements) {
    for (int64_t i = 0; i < tile.block.count; ++i) {
      const float value = to_float(elements[tile.block.first + i]);
      for (int64_t row = 0; row < tile.num_rows; ++row) {
        data[row * tile.row_stride + i * tile.output_stride] += value;
      }
    }
  });
}

// `stride` is the tile's `output_stride`, as a constant if it is 1.
void store(const LinearArgs& args, const Tile& tile, auto stride) {
  const int64_t count = tile.block.count;
  for (int64_t row = 0; row < tile.num_rows; ++row) {
    const float* from = tile.data + row * tile.row_stride;
    float* to = row_of(args.output, tile.first_row + row) + tile.block.output_column;
    if (args.combine == Combine::add) {
      for (int64_t i = 0; i < count; ++i) to[i] += from[i * stride];
    } else {
      for (int64_t i = 0; i < count; ++i) to[i] = from[i * stride];
    }
  }
}

constexpr std::integral_constant<int64_t, 1> kAdjacent;

// Scales, adds biases and gates. `results` is [operands][size], and the tiles lie in its
// first row.
void finish(const VectorKernels& kernels, const LinearArgs& args, std::span<const Tile> tiles,
            float* results, int64_t size) {
  for (const Tile& tile : tiles) {
    for (int64_t operand = 0; operand < num_operands(args); ++operand) {
      const auto& [matrix, bias] = tile.block.projection[operand];
      if (matrix.type == DType::int8)
        scale_outputs(matrix.scales().values, tile, tile.data + operand * size);
      if (bias) add_bias(*bias, tile, tile.data + operand * size);
    }
  }
  if (const float scale = args.scale; scale != 1) {
    const int64_t count = num_operands(args) * size;
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) results[i] *= scale;
  }
  if (args.combine == Combine::gate) kernels.gate(results, results + size, size);
}

void stream_block(const Context& context, const MatrixKernels& kernels, const LinearArgs& args,
                  const float* inputs, const Block& block, Scratch& scratch) {
  const int64_t num_rows = args.input.count;
  const Runs runs{block.count};
  const int64_t stride = round_up(runs.steps * kRuns, Scratch::kLineFloats);
  float* results = scratch.get(num_operands(args) * num_rows * stride);
  for (int64_t operand = 0; operand < num_operands(args); ++operand) {
    const Weight& matrix = block.projection[operand].matrix;
    DotArgs dot{inputs,
                num_rows,
                matrix.type,
                {},
                runs.steps,
                matrix.columns,
                results + operand * num_rows * stride,
                stride};
    for (int64_t run = 0; run < kRuns; ++run) {
      dot.runs[run] = element_address(matrix, block.first + runs.first(run), 0);
      if (matrix.type == DType::fp8)
        dot.scales[run] = matrix.scales().of_row(block.first + runs.first(run));
      if (matrix.type == DType::mxfp4)
        dot.exponents[run] = matrix.fp4_scales().of_row(block.first + runs.first(run));
    }
    dot.scale_shift = matrix.scale_shift;
    kernels.dot(dot);
  }
  std::array<Tile, kRuns> tiles{};
  for (int64_t run = 0; run < kRuns; ++run) {
    const int64_t skipped = runs.num_repeated(run);
    tiles[run] = {block.part(runs.first(run) + skipped, runs.steps - skipped),
                  results + skipped * kRuns + run,
                  0,
                  num_rows,
                  stride,
                  kRuns};
  }
  finish(context.kernels.vector, args, tiles, results, num_rows * stride);
  for (const Tile& tile : tiles) store(args, tile, kRuns);
}

// For more rows, memory would lie idle during the later passes over each stretch of weights. So
// those passes prefetch the next stretch. `block.count` is a multiple of kDotBlockOutputs.
void stream_block_in_passes(const Context& context, const MatrixKernels& kernels,
                            const LinearArgs& args, const float* inputs, const Block& block,
                            Scratch& scratch) {
  const int64_t num_rows = args.input.count;
  const int64_t stride = round_up(block.count, Scratch::kLineFloats) + Scratch::kLineFloats;
  float* results = scratch.get(num_operands(args) * num_rows * stride);
  for (int64_t operand = 0; operand < num_operands(args); ++operand) {
    const Weight& matrix = block.projection[operand].matrix;
    const int64_t pace =
        ceil_div(kSizeMultiple * size_of(matrix.type), ceil_div(num_rows, kBlockRows));
    for (int64_t output = 0; output < block.count; output += kDotBlockOutputs) {
      Prefetcher ahead{element_address(matrix, block.first + output + kDotBlockOutputs, 0), pace};
      for_row_blocks(num_rows, [&](int64_t first, int64_t count) {
        kernels.dot_block({inputs + first * matrix.columns, count, matrix.type,
                           element_address(matrix, block.first + output, 0), matrix.columns,
                           results + (operand * num_rows + first) * stride + output, stride},
                          ahead);
      });
    }
  }
  const Tile tile{block, results, 0, num_rows, stride, 1};
  finish(context.kernels.vector, args, {&tile, 1}, results, num_rows * stride);
  store(args, tile, kAdjacent);
}

void stream_weights(const Context& context, const MatrixKernels& kernels, const LinearArgs& args) {
  const Weight& first = args.projections[0].matrix;
  const int64_t size = first.columns;
  const int64_t num_rows = args.input.count;
  float* inputs = context.shared.get(num_rows * size);
  context.threads.for_ranges(num_rows, kBlockRows,
                             [&](int64_t begin, int64_t end, Scratch& scratch) {
                               for (int64_t row = begin; row < end; ++row)
                                 kernels.pack_input(input_row(args, row, scratch.get(size)), size,
                                                    first.type, inputs + row * size);
                             });

  const bool in_passes = kernels.dot_block != nullptr && num_rows > kMaxPreciseRows &&
                         !is_scaled_along_rows(first.type);
  // Each thread takes one stretch of the outputs, so that its runs are long.
  const std::vector<Block> blocks = cut_blocks(args, kDotOutputs);
  const int64_t total = blocks.back().output_column + blocks.back().count;
  const int64_t share = round_up(ceil_div(total, context.threads.count()), Scratch::kLineFloats);
  context.threads.for_ranges(total, share, [&](int64_t begin, int64_t end, Scratch& scratch) {
    for (const Block& block : blocks) {
      const int64_t offset = std::max<int64_t>(begin - block.output_column, 0);
      const int64_t count = std::min(end - block.output_column, block.count) - offset;
      if (count <= 0) continue;
      const int64_t most = in_passes ? count / kDotBlockOutputs * kDotBlockOutputs : 0;
      if (most > 0)
        stream_block_in_passes(context, kernels, args, inputs, block.part(offset, most), scratch);
      if (most < count)
        stream_block(context, kernels, args, inputs, block.part(offset + most, count - most),
                     scratch);
    }
  });
}

class PanelProduct {
 public:
  PanelProduct(const Context& context, const MatrixKernels& kernels, const LinearArgs& args)
      : context_(context),
        kernels_(kernels),
        args_(args),
        size_(args.projections[0].matrix.columns),
        depth_(size_ / kernels.values_per_word),
        panel_rows_(kernels.block_width),
        num_panels_(ceil_div(args.input.count, panel_rows_)),
        slab_depth_(round_up(ceil_div(depth_, ceil_div(depth_ * panel_rows_, kPanelFloats)), 16)),
        panels_(context.shared.get(num_panels_ * depth_ * panel_rows_)) {}

  void run() {
    context_.threads.for_each(num_panels_,
                              [&](int64_t panel, Scratch& scratch) { pack(panel, scratch); });
    const std::vector<Block> blocks = cut_blocks(args_, kPanelOutputs);
    context_.threads.for_each(std::ssize(blocks), [&](int64_t index, Scratch& scratch) {
      // The threads take the blocks in turn, so this one's next block is likely to be that far on.
      const int64_t next =
          std::min<int64_t>(index + context_.threads.count(), std::ssize(blocks) - 1);
      multiply(blocks[index], blocks[next], scratch);
    });
  }

 private:
  // The panels share the vectors evenly, since a narrow one is inefficient.
  int64_t first_row(int64_t panel) const {
    const int64_t num_vectors = ceil_div(args_.input.count, kernels_.lanes);
    return std::min(num_vectors * panel / num_panels_ * kernels_.lanes, args_.input.count);
  }
  int64_t rows_in(int64_t panel) const { return first_row(panel + 1) - first_row(panel); }
  int64_t width_of(int64_t panel) const { return round_up(rows_in(panel), kernels_.lanes); }
  float* panel_data(int64_t panel) const { return panels_ + panel * depth_ * panel_rows_; }

  // A vector's worth of rows at a time become words, which are then transposed.
  void pack(int64_t panel, Scratch& scratch) const {
    const VectorKernels& vector = context_.kernels.vector;
    const int64_t width = width_of(panel), stride = round_up(depth_, kMostLanes) + kMostLanes;
    const int64_t num_transposed = depth_ / 4 * 4;
    float* words = scratch.get(kernels_.lanes * stride + size_);
    for (int64_t first = 0; first < width; first += kernels_.lanes) {
      for (int64_t i = 0; i < kernels_.lanes; ++i) {
        float* own = words + i * stride;
        if (first + i >= rows_in(panel)) {
          std::fill_n(own, depth_, 0.0F);
        } else {
          to_words(input_row(args_, first_row(panel) + first + i, words + kernels_.lanes * stride),
                   own);
        }
        for (int64_t k = num_transposed; k < depth_; ++k)
          panel_data(panel)[k * width + first + i] = own[k];
      }
      Prefetcher idle{words};
      vector.transpose(
          {words, stride, kernels_.lanes, num_transposed, panel_data(panel) + first, width, false},
          idle);
    }
  }

  void to_words(const float* row, float* words) const {
    if (kernels_.values_per_word == 1) {
      std::copy_n(row, size_, words);
    } else {
      context_.kernels.vector.round_to_pairs(row, size_, 1, words);
    }
  }

  // For all the weights of an operand of `block`, while those before them are multiplied.
  Prefetcher prefetcher(const Block& block, int64_t operand) const {
    const Weight& matrix = block.projection[operand].matrix;
    const int64_t bytes = size_of(matrix.type, block.count * size_);
    const int64_t steps = kernels_.num_steps(block.count, depth_, args_.input.count);
    return {element_address(matrix, block.first, 0),
            std::min(ceil_div(bytes, steps), kCacheLineBytes)};
  }

  // A row of bf16 is a row of pairs. But AMX reads 16 rows at once, which would fall in too few
  // sets of the cache.
  bool reads_in_place(const Weight& matrix) const {
    return matrix.type == DType::bf16 && kernels_.values_per_word == 2 &&
           kernels_.block_rows == kBlockRows &&
           reinterpret_cast<uintptr_t>(matrix.data.get()) % alignof(float) == 0;
  }

  // Turns some of a row into words. Scales that change along the row are applied here.
  void stage(const Weight& matrix, int64_t row, const Range& depth, float* words) const {
    const Range columns = depth.times(kernels_.values_per_word);
    if (matrix.type == DType::mxfp4) {
      context_.kernels.vector.fp4_to_words(
          static_cast<const Fp4Pair*>(element_address(matrix, row, 0)),
          matrix.fp4_scales().of_row(row), columns, kernels_.values_per_word == 2, words);
      return;
    }
    if (matrix.type != DType::fp8) {
      kernels_.to_words(matrix.type, element_address(matrix, row, columns.first), columns.count,
                        words);
      return;
    }
    const Scales scales = matrix.scales();
    for (int64_t first = columns.first, end = 0; first < columns.end(); first = end) {
      end = std::min(((first >> scales.shift) + 1) << scales.shift, columns.end());
      context_.kernels.vector.fp8_to_words(
          static_cast<const Fp8*>(element_address(matrix, row, first)), end - first,
          scales.at(row, first), kernels_.values_per_word == 2,
          words + (first - columns.first) / kernels_.values_per_word);
    }
  }

  void multiply(const Block& block, const Block& next_block, Scratch& scratch) const {
    const int64_t tile_size = kPanelOutputs * panel_rows_;
    const int64_t tiles_stride = num_operands(args_) * tile_size;
    const int64_t words_stride = slab_depth_ + Scratch::kLineFloats;  // avoids cache conflicts
    float* words =
        scratch.get(kPanelOutputs * words_stride + num_panels_ * tiles_stride + tile_size);
    float* tiles = words + kPanelOutputs * words_stride;
    float* by_rows = tiles + num_panels_ * tiles_stride;
    for (int64_t operand = 0; operand < num_operands(args_); ++operand) {
      const Weight& matrix = block.projection[operand].matrix;
      const bool in_place = reads_in_place(matrix);
      Prefetcher ahead = operand + 1 < num_operands(args_) ? prefetcher(block, operand + 1)
                                                           : prefetcher(next_block, 0);
      for (int64_t first = 0; first < depth_; first += slab_depth_) {
        const int64_t depth = std::min(slab_depth_, depth_ - first);
        const float* weights = words;
        if (in_place) {
          weights = static_cast<const float*>(element_address(matrix, block.first, 2 * first));
        } else {
          for (int64_t i = 0; i < block.count; ++i)
            stage(matrix, block.first + i, {first, depth}, words + i * words_stride);
        }
        for (int64_t panel = 0; panel < num_panels_; ++panel) {
          const int64_t width = width_of(panel);
          kernels_.multiply(
              {weights, in_place ? depth_ : words_stride, panel_data(panel) + first * width, width,
               tiles + panel * tiles_stride + operand * tile_size, width, block.count, depth, width,
               first > 0},
              ahead);
        }
      }
    }
    for (int64_t panel = 0; panel < num_panels_; ++panel) {
      const Tile tile{
          block,          tiles + panel * tiles_stride, first_row(panel), rows_in(panel), 1,
          width_of(panel)};
      finish(context_.kernels.vector, args_, {&tile, 1}, tile.data, tile_size);
      Prefetcher idle{by_rows};
      context_.kernels.vector.transpose(
          {tile.data, width_of(panel), block.count, width_of(panel), by_rows, kPanelOutputs, false},
          idle);
      store(args_, {block, by_rows, tile.first_row, tile.num_rows, kPanelOutputs, 1}, kAdjacent);
    }
  }

  const Context& context_;
  const MatrixKernels& kernels_;
  const LinearArgs& args_;
  int64_t size_;   // of an input row
  int64_t depth_;  // the same in words
  int64_t panel_rows_;
  int64_t num_panels_;
  int64_t slab_depth_;
  float* panels_;  // [panel][depth][width]
};

}  // namespace

void linear(const Context& context, const LinearArgs& args) {
  const Weight& first = args.projections[0].matrix;
  const bool one_type = std::ranges::all_of(
      args.projections, [&](const Projection& other) { return other.matrix.type == first.type; });
  if (args.input.count < context.kernels.least_panel_rows(first.type) && one_type &&
      first.columns % kSizeMultiple == 0) {
    stream_weights(context, context.kernels.matrix(first.type, first.columns), args);
    return;
  }
  const MatrixKernels& kernels =
      one_type ? context.kernels.panels(first.type, first.columns) : context.kernels.vector.f32;
  for (int64_t row = 0; row < args.input.count; row += kMaxPackedRows) {
    LinearArgs part = args;
    const int64_t count = std::min(kMaxPackedRows, args.input.count - row);
    part.input = args.input.slice(row, count);
    part.output = args.output.slice(row, count);
    PanelProduct(context, kernels, part).run();
  }
}

}  // namespace sfi::cpu
