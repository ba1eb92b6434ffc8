#include "comm/mpi_job.h"

#include <dlfcn.h>
#include <mpi.h>

#include <algorithm>
#include <numeric>
#include <thread>

#include "comm/fuse.h"
#include "comm/host_links.h"
#include "comm/library_setup.h"
#include "comm/ucx.h"
#include "common/machine.h"

namespace sfi {
namespace {

constexpr Seconds kLeastPatience{10};  // MPI takes seconds to start

// MPI has no call that names the point-to-point layer in use. Open MPI exports its description,
// which begins like this in version 2.1 of its component interface.
std::string name_mpi_layer() {
  struct Component {
    std::array<int, 3> interface_version;
    std::array<char, 16> project;
    std::array<int, 3> project_version;
    std::array<char, 32> framework;
    std::array<int, 3> framework_version;
    std::array<char, 64> name;
  };
  const auto* chosen =
      static_cast<const Component*>(::dlsym(RTLD_DEFAULT, "mca_pml_base_selected_component"));
  if (chosen == nullptr || chosen->interface_version != std::array{2, 1, 0}) return "MPI";
  const std::string name = chosen->name.data();
  return fmt::format("MPI's {} layer{}", name,
                     name == "ob1" ? " (by default, shared memory or TCP)" : "");
}

class MpiJob : public Job {
 public:
  explicit MpiJob(Seconds peer_timeout) : patience_(std::max(peer_timeout, kLeastPatience)) {
    const Fuse fuse = expect_others();
    // Two threads take turns in MPI. At any lower level, its UCX layer allows only one.
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &thread_level_);
    MPI_Comm_rank(ring_, &rank_);
    const Hosts as_launched = all_gather(host_name());
    const std::vector<int> order = order_by_host(as_launched);
    rank_ = static_cast<int>(std::ranges::find(order, rank_) - order.begin());
    MPI_Comm_split(MPI_COMM_WORLD, 0, rank_, &ring_);
    for (const int rank : order) assembly_.hosts.push_back(as_launched[rank]);
    assembly_.all_gather = [this](const std::string& own) { return all_gather(own); };
  }

  // Closing an endpoint needs its peer's help, so the workers live until all ranks have closed.
  ~MpiJob() override {
    std::optional<Fuse> fuse;  // not for a client's command, which rank 0 alone runs, for any time
    if (links_)
      fuse.emplace(patience_, "the work is done, but MPI does not shut down: a rank is lost");
    for (const auto& worker : workers_) worker->close();
    progress_until([&] { return std::ranges::all_of(workers_, &UcxWorker::is_closed); });
    MPI_Request barrier = MPI_REQUEST_NULL;
    MPI_Ibarrier(MPI_COMM_WORLD, &barrier);
    progress_until([&] {
      int done = 0;
      MPI_Test(&barrier, &done, MPI_STATUS_IGNORE);
      return done != 0;
    });
    workers_.clear();
    MPI_Comm_free(&ring_);
    MPI_Finalize();
  }

  int rank() const override { return rank_; }
  const Hosts& hosts() const override { return assembly_.hosts; }
  const Assembly& assembly() const { return assembly_; }

  TransportNames name_transports() const {
    return {name_mpi_layer(), "UCX over " + links_->name_transports((rank_ + 1) % size())};
  }

  // Both workers start here: MPI's blocking calls are safe only while no rank has had slow work.
  std::unique_ptr<ControlTransport> open_control() override {
    assembly_.agree([&] {
      if (thread_level_ < MPI_THREAD_MULTIPLE)
        refuse("{} lacks MPI_THREAD_MULTIPLE: use Open MPI 4 or later", mpi_version());
    });
    for (const auto waiting : {UcxWorker::Waiting::sleeps, UcxWorker::Waiting::polls}) {
      std::string address;
      assembly_.agree([&] {
        address = workers_.emplace_back(std::make_unique<UcxWorker>(rank_, waiting))->address();
      });
      const std::vector<std::string> addresses = all_gather(address);
      assembly_.agree([&] { workers_.back()->connect(addresses); });
    }
    links_ = std::make_unique<HostLinks>(ring_, *workers_.back());
    return make_ucx_control(*workers_.front(), [this] { return links_->nudge(); });
  }

  std::unique_ptr<TensorTransport> open_tensors(Device& device,
                                                const ControlChannel& control) override {
    return make_host_tensors(*links_, device, control);
  }

  void abort(int exit_code) override {
    const Fuse fuse(kLeastPatience, "the launcher does not answer");
    MPI_Abort(MPI_COMM_WORLD, exit_code);
  }

 private:
  // No heartbeats pass yet, so it cannot tell which rank is missing.
  Fuse expect_others() const {
    return {
        patience_,
        fmt::format("a rank on {} has waited {:g} s for the others to start: one is stopped or "
                    "cut off, or MPI uses an interface that the hosts do not share; if they are "
                    "only slow, raise --peer-timeout",
                    host_name(), patience_.count())};
  }

  std::vector<std::string> all_gather(const std::string& own) const {
    const Fuse fuse = expect_others();
    int size = 0;
    MPI_Comm_size(ring_, &size);
    const auto own_size = static_cast<int>(own.size());
    std::vector<int> sizes(size);
    MPI_Allgather(&own_size, 1, MPI_INT, sizes.data(), 1, MPI_INT, ring_);
    std::vector<int> starts(size);
    std::exclusive_scan(sizes.begin(), sizes.end(), starts.begin(), 0);
    std::string joined(starts.back() + sizes.back(), '\0');
    MPI_Allgatherv(own.data(), own_size, MPI_BYTE, joined.data(), sizes.data(), starts.data(),
                   MPI_BYTE, ring_);
    std::vector<std::string> all(size);
    for (int rank = 0; rank < size; ++rank) all[rank] = joined.substr(starts[rank], sizes[rank]);
    return all;
  }

  void progress_until(const std::function<bool()>& done) {
    while (!done()) {
      for (const auto& worker : workers_) worker->progress();
      std::this_thread::sleep_for(Seconds(1e-4));
    }
  }

  Seconds patience_;
  MPI_Comm ring_ = MPI_COMM_WORLD;  // then with each host's ranks together
  int rank_ = 0;
  int thread_level_ = MPI_THREAD_SINGLE;
  Assembly assembly_;
  std::vector<std::unique_ptr<UcxWorker>> workers_;  // for control, then for direct messages
  std::unique_ptr<HostLinks> links_;
};

}  // namespace

Launch join_mpi_job(Seconds peer_timeout) {
  prepare_for_mpi();
  auto job = std::make_unique<MpiJob>(peer_timeout);
  const Assembly& assembly = job->assembly();
  return {std::move(job), assembly};
}

std::optional<TransportNames> name_transports(const Job& job) {
  const auto* launched = dynamic_cast<const MpiJob*>(&job);
  if (launched == nullptr || job.size() == 1) return std::nullopt;
  return launched->name_transports();
}

std::string mpi_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  const std::string whole = text.data();
  return whole.substr(0, whole.find_first_of(",\n"));
}

std::string ucx_version() { return ucp_get_version_string(); }

}  // namespace sfi
