// Gated DeltaNet in its chunked form. Included by simd.cpp once for each instruction set.
//
// Let S be the state before a chunk, g[t] the share of it that is left after row t, and d[t][j] the
// share of row j's update that is left then. Row t adds k[t] u[t]' to the state, where
//
//   u[t] = beta[t] (v[t] - g[t] S'k[t] - the sum over j < t of d[t][j] (k[t] . k[j]) u[j])
//
// and puts out g[t] S'q[t] + the sum over j <= t of d[t][j] (q[t] . k[j]) u[j]. So the state is
// read and updated once for each chunk, by matrix products.

HWY_BEFORE_NAMESPACE();
namespace sfi::cpu::HWY_NAMESPACE {

class DeltaChunks {
 public:
  DeltaChunks(const MatrixKernels& matrix, const DeltaTask& task)
      : matrix_(matrix), args_(task.args), head_(args_.head(task.index)), next_(task.room) {}

  void load_state(const float* piece) {
    for (int64_t i = 0; i < key_dim_; ++i)
      std::copy_n(piece + i * value_dim_, value_dim_, state_ + i * state_stride_);
    std::copy_n(piece + key_dim_ * value_dim_, num_earlier_ * num_channels_, inputs_);
    const Weight& taps = args_.weights.taps;
    with_elements(taps.type, taps.data.get(), [&](const auto* elements) HWY_ATTR {
      for (int32_t i = 0; i < num_channels_; ++i) {
        const auto* own = elements + head_.taps_of(i) * (num_earlier_ + 1);
        for (int64_t tap = 0; tap <= num_earlier_; ++tap)
          taps_[tap * num_channels_ + i] = to_float(own[tap]);
      }
    });
    std::fill_n(turned_keys_, key_dim_ * kChunk, 0.0F);
  }

  void store_state(float* piece) const {
    for (int64_t i = 0; i < key_dim_; ++i)
      std::copy_n(state_ + i * state_stride_, value_dim_, piece + i * value_dim_);
    std::copy_n(inputs_, num_earlier_ * num_channels_, piece + key_dim_ * value_dim_);
  }

  // `outputs` is this head's part of the first row.
  void add_chunk(int64_t first_row, int64_t count, float* outputs) {
    convolve(first_row, count);
    multiply({keys_, key_dim_, state_, state_stride_, known_, value_dim_, 2 * count, key_dim_,
              value_dim_, false});
    multiply({keys_, key_dim_, turned_keys_, kChunk, likeness_, kChunk, 2 * count, key_dim_,
              round_up(count, kLanes), false});
    solve(first_row, count);
    float* sums = known_ + count * value_dim_;
    multiply({likeness_ + count * kChunk, kChunk, updates_, value_dim_, sums, value_dim_, count,
              count, value_dim_, true});
    for (int64_t t = 0; t < count; ++t) {
      finish(row_of(args_.inputs, first_row + t) + head_.gate, sums + t * value_dim_,
             outputs + t * args_.outputs.stride);
      scale(updates_ + t * value_dim_, value_dim_, left_[t + 1]);
    }
    for (int64_t i = 0; i < key_dim_; ++i) scale(state_ + i * state_stride_, value_dim_, left_[0]);
    multiply({turned_keys_, kChunk, updates_, value_dim_, state_, state_stride_, key_dim_, count,
              value_dim_, true});
  }

 private:
  static constexpr int64_t kChunk = DeltaTask::kChunkRows;
  // Smaller shares become 0, since subnormal numbers are slow on some processors.
  static constexpr float kLeastShare = 1e-15F;

  float* take(int64_t size) { return std::exchange(next_, next_ + size); }

  void multiply(const ProductArgs& product) const {
    Prefetcher idle{state_};
    matrix_.multiply(product, idle);
  }

  static void scale(float* values, int64_t size, float factor) {
    for (int64_t i = 0; i < size; i += kLanes)
      store(hn::Mul(load(values + i), splat(factor)), values + i);
  }

  // Returns the sum of the results' squares.
  float convolve_part(int64_t row, int64_t first_channel, int64_t size, float* to) const {
    Vec squares = splat(0);
    for (int64_t i = 0; i < size; i += kLanes) {
      Vec sum = splat(0);
      for (int64_t tap = 0; tap <= num_earlier_; ++tap) {
        const int64_t at = tap * num_channels_ + first_channel + i;
        sum = hn::MulAdd(load(taps_ + at), load(inputs_ + row * num_channels_ + at), sum);
      }
      sum = times_sigmoid(sum, sum);
      squares = hn::MulAdd(sum, sum, squares);
      store(sum, to + i);
    }
    return sum_of(squares);
  }

  void convolve(int64_t first_row, int64_t count) {
    for (int64_t t = 0; t < count; ++t) {
      const float* from = row_of(args_.inputs, first_row + t);
      float* to = inputs_ + (num_earlier_ + t) * num_channels_;
      std::copy_n(from + head_.query, key_dim_, to);
      std::copy_n(from + head_.key, key_dim_, to + key_dim_);
      std::copy_n(from + head_.value, value_dim_, to + 2 * key_dim_);
    }
    for (int64_t t = 0; t < count; ++t) {
      float* key = keys_ + t * key_dim_;
      float* query = key + count * key_dim_;
      const float query_squares = convolve_part(t, 0, key_dim_, query) + kDeltaNormEpsilon;
      const float key_squares = convolve_part(t, key_dim_, key_dim_, key) + kDeltaNormEpsilon;
      convolve_part(t, 2 * key_dim_, value_dim_, updates_ + t * value_dim_);
      scale(query, key_dim_, 1 / std::sqrt(query_squares * static_cast<float>(key_dim_)));
      scale(key, key_dim_, 1 / std::sqrt(key_squares));
      for (int64_t i = 0; i < key_dim_; ++i) turned_keys_[i * kChunk + t] = key[i];
    }
    std::memmove(inputs_, inputs_ + count * num_channels_,
                 num_earlier_ * num_channels_ * sizeof(float));
  }

  // Turns the values into u, and applies the shares to the queries' products.
  void solve(int64_t first_row, int64_t count) {
    left_[0] = 1;
    for (int64_t t = 0; t < count; ++t) {
      const float* inputs = row_of(args_.inputs, first_row + t);
      const float kept = kept_share(args_.weights, head_, inputs);
      for (int64_t j = 0; j <= t; ++j)
        left_[j] = left_[j] * kept < kLeastShare ? 0 : left_[j] * kept;
      left_[t + 1] = 1;
      const Vec beta = splat(sigmoid(inputs[head_.beta]));
      float* of_key = likeness_ + t * kChunk;
      float* of_query = of_key + count * kChunk;
      for (int64_t j = 0; j < count; ++j) {
        of_key[j] *= j < t ? left_[j + 1] : 0;
        of_query[j] *= j <= t ? left_[j + 1] : 0;
      }
      float* update = updates_ + t * value_dim_;
      for (int64_t i = 0; i < value_dim_; i += kLanes) {
        Vec sum =
            hn::NegMulAdd(splat(left_[0]), load(known_ + t * value_dim_ + i), load(update + i));
        for (int64_t j = 0; j < t; ++j)
          sum = hn::NegMulAdd(splat(of_key[j]), load(updates_ + j * value_dim_ + i), sum);
        store(hn::Mul(beta, sum), update + i);
      }
      scale(known_ + (count + t) * value_dim_, value_dim_, left_[0]);
    }
  }

  void finish(const float* gates, const float* sums, float* output) const {
    apply_norm(args_.weights.norm, sums, output);
    for (int64_t i = 0; i < value_dim_; i += kLanes) {
      const Vec x = load(gates + i);
      store(times_sigmoid(hn::Mul(x, load(output + i)), x), output + i);
    }
  }

  const MatrixKernels& matrix_;
  const DeltaArgs& args_;
  const DeltaHead head_;
  float* next_;
  const int64_t key_dim_ = args_.shape.key_dim, value_dim_ = args_.shape.value_dim;
  const int64_t num_channels_ = args_.shape.num_channels(), num_earlier_ = args_.shape.num_taps - 1;
  const int64_t state_stride_ = value_dim_ + kMostLanes;
  float* state_ = take(key_dim_ * state_stride_);
  float* taps_ = take((num_earlier_ + 1) * num_channels_);
  float* inputs_ = take((num_earlier_ + kChunk) * num_channels_);
  float* keys_ = take(2 * kChunk * key_dim_);     // the chunk's keys, and then its queries
  float* turned_keys_ = take(key_dim_ * kChunk);  // transposed
  float* updates_ = take(kChunk * value_dim_);    // the values, and then u
  float* known_ = take(2 * kChunk * value_dim_);  // `keys_` times the state
  float* likeness_ = take(2 * kChunk * kChunk);   // `keys_` times the keys
  std::array<float, kChunk + 1> left_{};          // g, and then d, after the last row so far
};

inline void run_delta(const MatrixKernels& matrix, const DeltaTask& task) {
  const auto& [args, run, index, room] = task;
  DeltaChunks chunks(matrix, task);
  chunks.load_state(args.states.piece(run.from, index));
  const auto output_of = [&task](int64_t row) {
    return row_of(task.args.outputs, task.run.first_row + row) +
           int64_t{task.index} * task.args.shape.value_dim;
  };
  for (int64_t done = 0; done < run.num_rows; done += DeltaTask::kChunkRows) {
    chunks.add_chunk(run.first_row + done, std::min(DeltaTask::kChunkRows, run.num_rows - done),
                     output_of(done));
  }
  for (int64_t row = run.num_rows; row < run.num_rows + run.num_repeats; ++row)
    std::copy_n(output_of(row - 1), args.shape.value_dim, output_of(row));
  if (run.to >= 0) chunks.store_state(args.states.piece(run.to, index));
}

}  // namespace sfi::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
