// A stand-in for cuDNN, which knows one operation: attention over paged KV, with lengths.
#include <cmath>
#include <cstring>

#include "common/numbers.h"
#include "kernels/cuda/cudnn_api.h"
#include "kernels/cuda/library_attention.h"
#include "tests/emulator/gpu.h"
#include "tests/emulator/threads.h"

struct cudnnContext {  // NOLINT(readability-identifier-naming)
  cudaStream_t stream = nullptr;
};

namespace sfi::emulator {
namespace {

struct CudnnDescriptor {
  std::map<cudnnBackendAttributeName_t, std::vector<int64_t>> numbers;  // or addresses
  const CudnnDescriptor* source = nullptr;  // the next on the way to the operation
  std::map<cudnnBackendAttributeName_t, const CudnnDescriptor*> parts;
  bool is_final = false;
};

CudnnDescriptor& descriptor_at(void* raw) { return *static_cast<CudnnDescriptor*>(raw); }

template <typename T>
struct Tensor {
  T* data;
  std::vector<int64_t> sizes, strides;

  T* at(int64_t batch, int64_t head = 0, int64_t row = 0) const {
    require(batch >= 0 && batch < sizes[0] && head < sizes[1] && row < sizes[2],
            "cuDNN reads outside a tensor");
    return data + batch * strides[0] + head * strides[1] + row * strides[2];
  }
};

class PagedAttention {
 public:
  PagedAttention(const CudnnDescriptor& operation, const CudnnDescriptor& pack)
      : operation_(&operation), pack_(&pack) {}

  void run() const {
    for (int64_t batch = 0; batch < queries_.sizes[0]; ++batch) {
      for (int64_t head = 0; head < queries_.sizes[1]; ++head) {
        const std::vector<float> keys = gather(keys_, key_table_, batch, head);
        const std::vector<float> values = gather(values_, value_table_, batch, head);
        for (int64_t row = 0; row < *num_queries_.at(batch); ++row) {
          *lse_.at(batch, head, row) =
              attend(queries_.at(batch, head, row), keys, values, outputs_.at(batch, head, row));
        }
      }
    }
  }

 private:
  template <typename T>
  Tensor<T> find(cudnnBackendAttributeName_t name) const {
    const auto& numbers = operation_->parts.at(name)->numbers;
    const std::vector<int64_t>& ids = pack_->numbers.at(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
    const auto id = std::ranges::find(ids, numbers.at(CUDNN_ATTR_TENSOR_UNIQUE_ID)[0]);
    const int64_t address =
        pack_->numbers.at(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS).at(id - ids.begin());
    require(name == CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC ||
                address % numbers.at(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT)[0] == 0,
            "a tensor for cuDNN is misaligned");
    return {std::bit_cast<T*>(address), numbers.at(CUDNN_ATTR_TENSOR_DIMENSIONS),
            numbers.at(CUDNN_ATTR_TENSOR_STRIDES)};
  }

  std::vector<float> gather(const Tensor<Bf16>& blocks, const Tensor<int32_t>& table, int64_t batch,
                            int64_t head) const {
    std::vector<float> rows;
    for (int64_t token = 0; token < *num_tokens_.at(batch); ++token) {
      const Bf16* row =
          blocks.at(*table.at(batch, 0, token / blocks.sizes[2]), head, token % blocks.sizes[2]);
      for (int64_t i = 0; i < blocks.sizes[3]; ++i) rows.push_back(to_float(row[i]));
    }
    return rows;
  }

  // Returns the log-sum-exp.
  float attend(const Bf16* query, const std::vector<float>& keys, const std::vector<float>& values,
               Bf16* output) const {
    const int64_t size = queries_.sizes[3];
    std::vector<float> wide(size);
    std::transform(query, query + size, wide.begin(), [](Bf16 value) { return to_float(value); });
    std::vector<float> logits(keys.size() / size);
    for (int64_t token = 0; token < std::ssize(logits); ++token) {
      float sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int64_t i = 0; i < size; ++i) sum += wide[i] * keys[token * size + i];
      logits[token] = sum * scale_;
    }
    const float highest = std::ranges::max(logits);
    float total = 0;
    std::ranges::fill(wide, 0);
    for (int64_t token = 0; token < std::ssize(logits); ++token) {
      const float weight = std::exp(logits[token] - highest);
      total += weight;
      for (int64_t i = 0; i < size; ++i) wide[i] += weight * values[token * size + i];
    }
    for (int64_t i = 0; i < size; ++i) output[i] = to_bf16(wide[i] / total);
    return (highest + std::log(total)) * lse_factor_;
  }

  // Only while it is being made.
  const CudnnDescriptor *operation_, *pack_;
  Tensor<Bf16> queries_ = find<Bf16>(CUDNN_ATTR_OPERATION_SDPA_FWD_QDESC);
  Tensor<Bf16> keys_ = find<Bf16>(CUDNN_ATTR_OPERATION_SDPA_FWD_KDESC);
  Tensor<Bf16> values_ = find<Bf16>(CUDNN_ATTR_OPERATION_SDPA_FWD_VDESC);
  Tensor<Bf16> outputs_ = find<Bf16>(CUDNN_ATTR_OPERATION_SDPA_FWD_ODESC);
  Tensor<float> lse_ = find<float>(CUDNN_ATTR_OPERATION_SDPA_FWD_STATSDESC);
  Tensor<int32_t> num_queries_ = find<int32_t>(CUDNN_ATTR_OPERATION_SDPA_FWD_SEQ_LEN_QDESC);
  Tensor<int32_t> num_tokens_ = find<int32_t>(CUDNN_ATTR_OPERATION_SDPA_FWD_SEQ_LEN_KVDESC);
  Tensor<int32_t> key_table_ = find<int32_t>(CUDNN_ATTR_OPERATION_SDPA_FWD_PAGE_TABLE_KDESC);
  Tensor<int32_t> value_table_ = find<int32_t>(CUDNN_ATTR_OPERATION_SDPA_FWD_PAGE_TABLE_VDESC);
  float scale_ = *find<float>(CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC).data;
  // The wrong one gives it in base 2, as some other libraries do.
  float lse_factor_ = suffers("wrong-cudnn") ? 1 / std::log(2.0F) : 1;
};

cudnnStatus_t set_attribute(void* raw, cudnnBackendAttributeName_t name,
                            cudnnBackendAttributeType_t type, int64_t count, const void* values) {
  CudnnDescriptor& descriptor = descriptor_at(raw);
  if (descriptor.is_final) return CUDNN_STATUS_BAD_PARAM;
  if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
    const CudnnDescriptor& part = descriptor_at(*static_cast<void* const*>(values));
    if (!part.is_final) return CUDNN_STATUS_BAD_PARAM_NOT_FINALIZED;
    descriptor.parts[name] = &part;
    if (!part.numbers.contains(CUDNN_ATTR_TENSOR_UNIQUE_ID)) descriptor.source = &part;
  } else if (type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_VOID_PTR) {
    descriptor.numbers[name].resize(count);
    std::memcpy(descriptor.numbers[name].data(), values, count * sizeof(int64_t));
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t get_attribute(void* raw, cudnnBackendAttributeName_t name,
                            cudnnBackendAttributeType_t /*type*/, int64_t /*room*/, int64_t* count,
                            void* values) {
  *count = 1;
  if (name == CUDNN_ATTR_ENGINEHEUR_RESULTS) {
    descriptor_at(*static_cast<void**>(values)) = {.source = &descriptor_at(raw), .is_final = true};
  } else {
    require(name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, "an attribute that is not emulated");
    *static_cast<int64_t*>(values) = 0;
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t execute(cudnnHandle_t handle, void* plan, void* pack) {
  const CudnnDescriptor* operation = &descriptor_at(plan);
  while (operation->source != nullptr) operation = operation->source;
  Gpu& gpu = Gpu::current();
  gpu.enqueue(handle->stream, [&gpu, attention = PagedAttention(*operation, descriptor_at(pack))] {
    gpu.open_memory();
    attention.run();
    return true;
  });
  return CUDNN_STATUS_SUCCESS;
}

}  // namespace
}  // namespace sfi::emulator

const sfi::cuda::CudnnApi& sfi::cuda::cudnn_api() {
  static const CudnnApi api{
      .version = []() -> size_t { return emulator::suffers("old-cudnn") ? 90800 : 91900; },
      .error_string = [](cudnnStatus_t) { return "a bad parameter"; },
      .create =
          [](cudnnHandle_t* handle) {
            *handle = new cudnnContext;
            return CUDNN_STATUS_SUCCESS;
          },
      .destroy =
          [](cudnnHandle_t handle) {
            delete handle;
            return CUDNN_STATUS_SUCCESS;
          },
      .set_stream =
          [](cudnnHandle_t handle, cudaStream_t stream) {
            handle->stream = stream;
            return CUDNN_STATUS_SUCCESS;
          },
      .create_descriptor =
          [](cudnnBackendDescriptorType_t, void** raw) {
            *raw = new emulator::CudnnDescriptor;
            return CUDNN_STATUS_SUCCESS;
          },
      .destroy_descriptor =
          [](void* raw) {
            delete &emulator::descriptor_at(raw);
            return CUDNN_STATUS_SUCCESS;
          },
      .set_attribute = emulator::set_attribute,
      .get_attribute = emulator::get_attribute,
      .finalize =
          [](void* raw) {
            emulator::descriptor_at(raw).is_final = true;
            return CUDNN_STATUS_SUCCESS;
          },
      .execute = emulator::execute};
  return api;
}
