#include "comm/ucx.h"

#include <fmt/ranges.h>
#include <poll.h>

#include <cmath>
#include <cstdio>
#include <deque>
#include <list>
#include <map>
#include <set>
#include <sstream>

#include "common/error.h"

namespace sfi {
namespace {

// A message's tag is its sender's rank.
constexpr ucp_tag_t kWholeTag = ~ucp_tag_t{0};
constexpr ucp_request_param_t kNoParameters{};

void check_start(ucs_status_t status, const char* step) {
  if (status == UCS_OK) return;
  refuse(
      "UCX cannot {}: {}. Check UCX_TLS and UCX_NET_DEVICES against `ucx_info -d`, or unset "
      "them; UCX_TLS=tcp,self works on any network",
      step, ucs_status_string(status));
}

void check_link(ucs_status_t status, int peer) {
  if (status == UCS_OK || status == UCS_INPROGRESS) return;
  throw PeerError(fmt::format("the link to rank {} failed: {}", peer, ucs_status_string(status)));
}

class UcxControl : public ControlTransport {
 public:
  UcxControl(UcxWorker& worker, std::function<Seconds()> chore)
      : worker_(worker), chore_(std::move(chore)) {
    check_start(ucp_worker_get_efd(worker.get(), &events_), "sleep on its transports");
  }

  void send(int peer, std::string bytes) override {
    auto buffer = std::make_unique<std::string>(std::move(bytes));
    UcxWorker::Request request = worker_.send(peer, std::as_bytes(std::span(*buffer)));
    sends_.push_back({std::move(buffer), std::move(request)});
  }

  std::optional<ControlMessage> poll() override {
    do {
      start_receives();
    } while (worker_.progress());
    sends_.remove_if([](const InFlight& send) { return send.request.is_done(); });
    // A long message may finish after a later short one, or never if its sender is lost.
    for (auto& [peer, queue] : receives_) {
      if (!queue.front().request.is_done()) continue;
      ControlMessage message{peer, std::move(*queue.front().buffer)};
      queue.pop_front();
      if (queue.empty()) receives_.erase(message.sender);
      return message;
    }
    return std::nullopt;
  }

  bool is_sending() const override { return !sends_.empty(); }

  void wait(Seconds timeout) override {
    timeout = std::min(timeout, chore_());
    if (ucp_worker_arm(worker_.get()) == UCS_ERR_BUSY) return;
    // Not every transport signals that it has room to send again.
    const bool in_flight = is_sending() || !receives_.empty();
    pollfd descriptor{events_, POLLIN, 0};
    ::poll(&descriptor, 1, in_flight ? 1 : static_cast<int>(std::ceil(timeout.count() * 1000)));
  }

  void wake() override { ucp_worker_signal(worker_.get()); }

 private:
  struct InFlight {
    std::unique_ptr<std::string> buffer;
    UcxWorker::Request request;
  };

  void start_receives() {
    ucp_tag_recv_info_t info{};
    while (ucp_tag_message_h message = ucp_tag_probe_nb(worker_.get(), 0, 0, 1, &info)) {
      const auto peer = static_cast<int>(info.sender_tag);
      auto buffer = std::make_unique<std::string>(info.length, '\0');
      UcxWorker::Request request(
          ucp_tag_msg_recv_nbx(worker_.get(), buffer->data(), info.length, message, &kNoParameters),
          peer);
      receives_[peer].push_back({std::move(buffer), std::move(request)});
    }
  }

  UcxWorker& worker_;
  std::function<Seconds()> chore_;
  int events_ = -1;
  std::list<InFlight> sends_;
  std::map<int, std::deque<InFlight>> receives_;  // by sender; none is empty
};

}  // namespace

UcxWorker::Request::Request(ucs_status_ptr_t pointer, int peer) : peer_(peer) {
  if (UCS_PTR_IS_ERR(pointer)) check_link(UCS_PTR_STATUS(pointer), peer);
  handle_.reset(pointer);  // null if the operation is done already
}

bool UcxWorker::Request::is_done() const {
  if (!handle_) return true;
  const ucs_status_t status = ucp_request_check_status(handle_.get());
  check_link(status, peer_);
  return status == UCS_OK;
}

UcxWorker::UcxWorker(int rank, Waiting waiting) : rank_(rank) {
  ucp_params_t params{};
  params.field_mask = UCP_PARAM_FIELD_FEATURES;
  params.features = UCP_FEATURE_TAG;
  if (waiting == Waiting::sleeps) params.features |= UCP_FEATURE_WAKEUP;
  ucp_context_h context = nullptr;
  check_start(ucp_init(&params, nullptr, &context), "start");
  context_.reset(context);

  ucp_worker_params_t worker_params{};
  worker_params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  worker_params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  ucp_worker_h worker = nullptr;
  check_start(ucp_worker_create(context, &worker_params, &worker), "open its transports");
  worker_.reset(worker);
}

std::string UcxWorker::address() const {
  ucp_address_t* address = nullptr;
  size_t size = 0;
  check_start(ucp_worker_get_address(worker_.get(), &address, &size), "name its transports");
  std::string bytes(reinterpret_cast<const char*>(address), size);
  ucp_worker_release_address(worker_.get(), address);
  return bytes;
}

void UcxWorker::connect(const std::vector<std::string>& addresses) {
  endpoints_.resize(addresses.size());
  for (int peer = 0; peer < std::ssize(addresses); ++peer) {
    if (peer == rank_) continue;
    ucp_ep_params_t params{};
    params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
    params.address = reinterpret_cast<const ucp_address_t*>(addresses[peer].data());
    check_start(ucp_ep_create(worker_.get(), &params, &endpoints_[peer]),
                fmt::format("reach rank {}", peer).c_str());
  }
}

// UCX 1.13 gives them only as text, in lines like "#  lane[0]:  2:tcp/eth0.0 md[1] -> ...".
std::string UcxWorker::name_transports(int peer) const {
  std::string text(size_t{1} << 16, '\0');
  if (std::FILE* stream = ::fmemopen(text.data(), text.size(), "w")) {
    ucp_ep_print_info(endpoints_[peer], stream);
    std::fclose(stream);
  }
  std::set<std::string> names;
  std::istringstream words(text);
  for (std::string word; words >> word;) {
    if (!word.starts_with("lane[") || !(words >> word)) continue;
    const size_t start = word.find(':') + 1;
    names.insert(word.substr(start, word.rfind('.') - start));
  }
  return names.empty() ? "a transport that it does not name"
                       : fmt::format("{}", fmt::join(names, ", "));
}

void UcxWorker::close() {
  for (ucp_ep_h endpoint : std::exchange(endpoints_, {})) {
    if (endpoint == nullptr) continue;
    ucs_status_ptr_t request = ucp_ep_close_nbx(endpoint, &kNoParameters);
    if (UCS_PTR_IS_PTR(request)) closing_.push_back(request);
  }
}

bool UcxWorker::is_closed() {
  std::erase_if(closing_, [](ucs_status_ptr_t request) {
    if (ucp_request_check_status(request) == UCS_INPROGRESS) return false;
    ucp_request_free(request);
    return true;
  });
  return closing_.empty();
}

UcxWorker::Request UcxWorker::send(int peer, std::span<const std::byte> bytes) {
  return {ucp_tag_send_nbx(endpoints_[peer], bytes.data(), bytes.size(), rank_, &kNoParameters),
          peer};
}

UcxWorker::Request UcxWorker::receive(int peer, std::span<std::byte> bytes) {
  return {
      ucp_tag_recv_nbx(worker_.get(), bytes.data(), bytes.size(), peer, kWholeTag, &kNoParameters),
      peer};
}

std::unique_ptr<ControlTransport> make_ucx_control(UcxWorker& worker,
                                                   std::function<Seconds()> chore) {
  return std::make_unique<UcxControl>(worker, std::move(chore));
}

}  // namespace sfi
