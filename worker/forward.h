#pragma once

#include <array>
#include <optional>
#include <vector>

#include "kernels/device_array.h"
#include "model/weights.h"

namespace sfi {

// The model's forward pass, except attention, on this rank's rows. Both kinds of step call:
//
//   prepare; embed; for each layer { project; rotate; (attend); finish_layer }; sample;
//   read_samples
//
// Only `prepare` and `score` allocate or upload. Only `score` and the reads wait for the device.
class Forward {
 public:
  struct Input {
    std::vector<Token> tokens;
    std::vector<int32_t> positions;
    std::vector<SampleRow> samples;  // one for each of the last rows
    std::vector<LogitEdit> edits;
    std::vector<uint32_t> masks;
  };

  // Only the first `num_tokens` ids are ever sampled.
  Forward(Device& device, const ModelConfig& config, const HostWeights& weights,
          int64_t num_tokens);

  const ModelConfig& config() const { return config_; }

  void prepare(const Input& input);
  void embed();
  void project(int layer);
  // Applies RoPE to `kv_offsets.size()` rows from `first_row` on, and writes their queries and KV.
  void rotate(int layer, int64_t first_row, DeviceSpan<float> queries, const KvRows& kv,
              DeviceSpan<const int64_t> kv_offsets);
  // `partials` is the rows' attention over the whole context.
  void finish_layer(int layer, DeviceSpan<float> partials);
  void sample();
  std::vector<Sampled> read_samples();
  // Downloads the logits from which sample `index` was drawn.
  std::vector<float> read_logits(int64_t index) {
    return download(device_, logits_.slice(index, 1).data);
  }
  // Returns the log-probability of each row's given token. Call it after the last layer.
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
  DeviceArray<uint32_t> masks_{device_};
  DeviceArray<SampleRow> scored_rows_{device_};
  DeviceArray<Sampled> scores_{device_};
  DeviceArray<float> scored_logits_{device_};
  DeviceArray<float> activations_{device_};  // the memory behind the Rows below
  Rows turns_, hidden_, projected_, inner_, logits_;
};

}  // namespace sfi
