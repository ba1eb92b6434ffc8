#pragma once

#include <array>
#include <optional>
#include <vector>

#include "kernels/device_array.h"
#include "model/weights.h"

namespace sfi {

// The model, but for attention, on this rank's rows of a step. Both steps drive it:
//
//   prepare; embed; for each layer { project; rotate; (attend); finish_layer }; sample;
//   read_samples
//
// `score` aside, only `prepare` allocates and uploads, and only `read_samples` waits.
class Forward {
 public:
  struct Input {
    std::vector<Token> tokens;
    std::vector<int32_t> positions;
    std::vector<SampleRow> samples;  // for the last rows
    std::vector<LogitEdit> edits;
  };

  // Only the first `num_tokens` ids are ever sampled.
  Forward(Device& device, const ModelConfig& config, const HostWeights& weights,
          int64_t num_tokens);

  const ModelConfig& config() const { return config_; }

  void prepare(const Input& input);
  void embed();
  void project(int layer);
  // For as many rows from `first_row` on as `kv_offsets` has.
  void rotate(int layer, int64_t first_row, DeviceSpan<float> queries, const KvRows& kv,
              DeviceSpan<const int64_t> kv_offsets);
  // `partials` is the rows' attention over the whole context.
  void finish_layer(int layer, DeviceSpan<float> partials);
  void sample();
  std::vector<Sampled> read_samples();
  // Of one of those rows.
  std::vector<float> read_logits(int64_t index) {
    return download(device_, logits_.slice(index, 1).data);
  }
  // After the last layer: scores the given tokens of rows from `first_row` on, a few at a time.
  std::vector<Sampled> score(int64_t first_row, std::span<const SampleRow> rows);

 private:
  struct Mlp {
    std::array<Projection, 2> gate_up;
    Projection down;
  };

  struct Layer {
    Norm attention_norm;
    std::array<Projection, 3> query_key_value;
    std::optional<Norm> query_norm, key_norm;
    Projection output;
    Norm mlp_norm;
    std::optional<Mlp> mlp;
    std::optional<Experts> experts;
  };

  Norm load_norm(const HostWeight& scale);
  Experts load_experts(const HostWeights& weights, int layer);
  Layer load_layer(const HostWeights& weights, int layer);
  void unembed(const Rows& rows, const Rows& logits);

  Device& device_;
  ModelConfig config_;
  int64_t num_tokens_;
  Weight embedding_;
  std::vector<Layer> layers_;
  int64_t inner_size_ = 0;  // of the widest MLP that is not an expert
  Norm final_norm_;
  Projection unembedding_;

  DeviceArray<double> frequencies_{device_};
  DeviceArray<float> key_factors_{device_};  // [layer][KV head][head_dim / 2], for int8
  DeviceArray<Token> tokens_{device_};
  DeviceArray<int32_t> positions_{device_};
  DeviceArray<SampleRow> sample_rows_{device_};
  DeviceArray<Sampled> sampled_{device_};
  DeviceArray<LogitEdit> edits_{device_};
  DeviceArray<SampleRow> scored_rows_{device_};
  DeviceArray<Sampled> scores_{device_};
  DeviceArray<float> scored_logits_{device_};
  DeviceArray<float> activations_{device_};  // holds all of the following
  Rows turns_, hidden_, projected_, inner_, logits_;
};

}  // namespace sfi
