// cuDNN's paged attention, through its back-end API.
#include <fmt/format.h>

#include <array>

#include "kernels/cuda/cudnn_api.h"
#include "kernels/cuda/library_attention.h"

namespace sfi::cuda {
namespace {

constexpr size_t kLeastVersion = 91500;  // the first whose attention operation takes page tables
// A plan fixes how many blocks the KV has, and reads only those that its tables name.
constexpr int64_t kMostKvBytes = int64_t{1} << 39;

void check_cudnn(cudnnStatus_t status, const char* doing) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  throw LibraryError(
      fmt::format("cuDNN failed to {} ({})", doing, cudnn_api().error_string(status)));
}

class Descriptor {
 public:
  explicit Descriptor(cudnnBackendDescriptorType_t type) {
    cudnnBackendDescriptor_t made = nullptr;
    check_cudnn(cudnn_api().create_descriptor(type, &made), "make a descriptor");
    owner_ = {made, cudnn_api().destroy_descriptor};
  }

  cudnnBackendDescriptor_t get() const { return owner_.get(); }

  void set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, const auto* values,
           int64_t count = 1) const {
    check_cudnn(
        cudnn_api().set_attribute(get(), name, type, count, static_cast<const void*>(values)),
        "describe attention");
  }

  // `other` then lives as long as this does.
  void keep(const Descriptor& other) { parts_.push_back(other); }

  void set(cudnnBackendAttributeName_t name, const Descriptor& other) {
    keep(other);
    cudnnBackendDescriptor_t raw = other.get();
    set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, &raw);
  }

  // Returns whether there was one.
  bool read_first(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                  auto* value) const {
    int64_t count = 0;
    check_cudnn(cudnn_api().get_attribute(get(), name, type, 1, &count, static_cast<void*>(value)),
                "plan attention");
    return count > 0;
  }

  void finalize() const { check_cudnn(cudnn_api().finalize(get()), "plan attention"); }

 private:
  std::vector<Descriptor> parts_;
  std::shared_ptr<void> owner_;
};

// A tensor's id is the attribute that it is given as. Execution lists their addresses in this
// order.
constexpr std::array<int64_t, 10> kTensorIds{CUDNN_ATTR_OPERATION_SDPA_FWD_QDESC,
                                             CUDNN_ATTR_OPERATION_SDPA_FWD_KDESC,
                                             CUDNN_ATTR_OPERATION_SDPA_FWD_VDESC,
                                             CUDNN_ATTR_OPERATION_SDPA_FWD_ODESC,
                                             CUDNN_ATTR_OPERATION_SDPA_FWD_STATSDESC,
                                             CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC,
                                             CUDNN_ATTR_OPERATION_SDPA_FWD_SEQ_LEN_QDESC,
                                             CUDNN_ATTR_OPERATION_SDPA_FWD_SEQ_LEN_KVDESC,
                                             CUDNN_ATTR_OPERATION_SDPA_FWD_PAGE_TABLE_KDESC,
                                             CUDNN_ATTR_OPERATION_SDPA_FWD_PAGE_TABLE_VDESC};

using Extents = std::array<int64_t, 4>;

void add_tensor(Descriptor& operation, cudnnBackendAttributeName_t name, cudnnDataType_t type,
                const Extents& sizes, std::optional<Extents> strides = std::nullopt) {
  const Extents steps =
      strides.value_or(Extents{sizes[1] * sizes[2] * sizes[3], sizes[2] * sizes[3], sizes[3], 1});
  const int64_t id = name;
  const int64_t alignment = 16;
  const bool is_on_host = name == CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC;
  const Descriptor tensor(CUDNN_BACKEND_TENSOR_DESCRIPTOR);
  tensor.set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, &type);
  tensor.set(CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, sizes.data(), std::ssize(sizes));
  tensor.set(CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, steps.data(), std::ssize(steps));
  tensor.set(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, &id);
  tensor.set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, &alignment);
  tensor.set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, &is_on_host);
  tensor.finalize();
  operation.set(name, tensor);
}

// A KV head's query heads count as more rows of one head, so that they share its tiles.
Descriptor describe_attention(const LibraryShape& shape) {
  const int64_t size = shape.heads.head_dim;
  const int64_t num_heads = shape.heads.num_kv_heads;
  const Extents rows{shape.batch, num_heads, shape.run_queries(), size};
  const Extents blocks{kMostKvBytes / int64_t{sizeof(Bf16)} / shape.block_size(), num_heads,
                       kPageTokens, size};
  const Extents block_strides{shape.block_size(), 2 * (kPageTokens * size), size, 1};
  const Extents lengths{shape.batch, 1, 1, 1};
  const Extents tables{shape.batch, 1, LibraryShape::kTablePages, 1};
  Descriptor op(CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR);
  add_tensor(op, CUDNN_ATTR_OPERATION_SDPA_FWD_QDESC, CUDNN_DATA_BFLOAT16, rows);
  add_tensor(op, CUDNN_ATTR_OPERATION_SDPA_FWD_KDESC, CUDNN_DATA_BFLOAT16, blocks, block_strides);
  add_tensor(op, CUDNN_ATTR_OPERATION_SDPA_FWD_VDESC, CUDNN_DATA_BFLOAT16, blocks, block_strides);
  add_tensor(op, CUDNN_ATTR_OPERATION_SDPA_FWD_ODESC, CUDNN_DATA_BFLOAT16, rows);
  add_tensor(op, CUDNN_ATTR_OPERATION_SDPA_FWD_STATSDESC, CUDNN_DATA_FLOAT,
             {rows[0], rows[1], rows[2], 1});
  add_tensor(op, CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC, CUDNN_DATA_FLOAT, {1, 1, 1, 1});
  add_tensor(op, CUDNN_ATTR_OPERATION_SDPA_FWD_SEQ_LEN_QDESC, CUDNN_DATA_INT32, lengths);
  add_tensor(op, CUDNN_ATTR_OPERATION_SDPA_FWD_SEQ_LEN_KVDESC, CUDNN_DATA_INT32, lengths);
  add_tensor(op, CUDNN_ATTR_OPERATION_SDPA_FWD_PAGE_TABLE_KDESC, CUDNN_DATA_INT32, tables);
  add_tensor(op, CUDNN_ATTR_OPERATION_SDPA_FWD_PAGE_TABLE_VDESC, CUDNN_DATA_INT32, tables);
  op.finalize();
  return op;
}

// With the engine that cuDNN's heuristics put first.
Descriptor make_plan(cudnnHandle_t handle, const Descriptor& operation) {
  Descriptor graph(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
  graph.set(CUDNN_ATTR_OPERATIONGRAPH_OPS, operation);
  graph.set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, &handle);
  graph.finalize();

  Descriptor heuristics(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
  const cudnnBackendHeurMode_t mode = CUDNN_HEUR_MODE_A;
  heuristics.set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph);
  heuristics.set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, &mode);
  heuristics.finalize();
  Descriptor engine(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
  engine.keep(heuristics);
  cudnnBackendDescriptor_t raw = engine.get();
  if (!heuristics.read_first(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, &raw))
    throw LibraryError(
        "cuDNN has no paged attention for this GPU and these heads, or cannot find libnvrtc");

  Descriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
  plan.set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, &handle);
  plan.set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, engine);
  plan.finalize();
  return plan;
}

std::shared_ptr<cudnnContext> open_handle(cudaStream_t stream) {
  cudnnHandle_t handle = nullptr;
  check_cudnn(cudnn_api().create(&handle), "start");
  std::shared_ptr<cudnnContext> owner(handle, cudnn_api().destroy);
  check_cudnn(cudnn_api().set_stream(handle, stream), "take a stream");
  return owner;
}

std::string cudnn_name() {
  const size_t version = cudnn_api().version();
  return fmt::format("cuDNN {}.{}", version / 10000, version / 100 % 100);
}

class CudnnAttention : public AttentionBackEnd {
 public:
  CudnnAttention(Device& device, cudaStream_t stream, const LibraryShape& shape)
      : value_offset_(int64_t{kPageTokens} * shape.heads.head_dim),
        handle_(open_handle(stream)),
        plan_(make_plan(handle_.get(), describe_attention(shape))),
        workspace_(device) {
    int64_t bytes = 0;
    plan_.read_first(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, &bytes);
    workspace_.resize(bytes);
  }

  std::string name() const override { return cudnn_name(); }

  void attend(const LibraryEntries& entries, const Bf16* kv, float scale) override {
    const std::array<const void*, kTensorIds.size()> addresses{
        entries.queries,     kv,
        kv + value_offset_,  entries.outputs,
        entries.lse,         &scale,
        entries.num_queries, entries.num_tokens,
        entries.tables,      entries.tables};
    const void* workspace = workspace_.span().address();
    const Descriptor pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    pack.set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, kTensorIds.data(),
             kTensorIds.size());
    pack.set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, addresses.data(),
             addresses.size());
    pack.set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, &workspace);
    pack.finalize();
    check_cudnn(cudnn_api().execute(handle_.get(), plan_.get(), pack.get()), "run attention");
  }

 private:
  int64_t value_offset_;
  std::shared_ptr<cudnnContext> handle_;
  Descriptor plan_;
  DeviceArray<std::byte> workspace_;
};

}  // namespace

std::unique_ptr<AttentionBackEnd> open_cudnn(Device& device, cudaStream_t stream,
                                             const LibraryShape& shape) {
  if (cudnn_api().version() < kLeastVersion)
    throw LibraryError(cudnn_name() + " is too old; install 9.15 or later");
  return std::make_unique<CudnnAttention>(device, stream, shape);
}

}  // namespace sfi::cuda
