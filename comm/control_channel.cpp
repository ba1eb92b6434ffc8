#include "comm/control_channel.h"

#include <algorithm>

#include "common/error.h"
#include "common/log.h"
#include "common/parallel.h"

namespace sfi {
namespace {

constexpr Seconds kLastWords{0.5};  // how long a failed rank tries to tell the others

}  // namespace

ControlChannel::ControlChannel(Job& job, Seconds peer_timeout)
    : rank_(job.rank()),
      assembly_{job.hosts(), [this](const std::string& own) { return all_gather(own); }},
      peer_timeout_(peer_timeout),
      transport_(job.open_control()),
      watchdog_(rank_, job.hosts(), peer_timeout, Clock::now()) {
  for (int peer = 0; peer < size(); ++peer) {
    if ((rank_ == 0) != (peer == 0)) partners_.push_back(peer);
  }
  thread_ = std::thread([this] { run(); });
}

ControlChannel::~ControlChannel() {
  const bool had_failed = failed_;
  signal_partners(Signal::goodbye);
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  transport_->wake();
  thread_.join();
  if (failed_ && !had_failed) log_warning("while shutting down: {}", failure_);
}

// The kind travels as the last byte.
void ControlChannel::post(int peer, uint8_t kind, std::string bytes) {
  bytes.push_back(static_cast<char>(kind));
  if (peer == rank_) {
    deliver({rank_, std::move(bytes)});
    return;
  }
  {
    const std::lock_guard lock(mutex_);
    outbox_.emplace_back(peer, std::move(bytes));
  }
  transport_->wake();
}

void ControlChannel::signal_partners(Signal signal, const std::string& text) {
  for (const int partner : partners_) post(partner, static_cast<uint8_t>(signal), text);
}

void ControlChannel::send(int peer, Mailbox mailbox, std::string bytes) {
  expect(peer == 0 || rank_ == 0, "a control message to or from rank 0");
  post(peer, static_cast<uint8_t>(mailbox), std::move(bytes));
}

ControlMessage ControlChannel::receive(Mailbox mailbox) {
  const auto index = static_cast<size_t>(mailbox);
  std::optional<Pulse::Scope> idle;
  if (mailbox != Mailbox::coordinator) idle.emplace(pulse_, Activity::idle);
  std::unique_lock lock(mutex_);
  // Rank 0's plans come from itself, so only there may a wait go on after a partner has left.
  const auto deserted = [&] {
    return first_to_leave_ && (rank_ != 0 || mailbox != Mailbox::worker);
  };
  arrived_[index].wait(lock, [&] { return failed_ || !inboxes_[index].empty() || deserted(); });
  if (failed_) throw PeerError(failure_);
  if (inboxes_[index].empty()) {
    const std::string reason =
        name_rank(hosts(), *first_to_leave_) + " has left early: see its own message";
    lock.unlock();
    fail(reason);
    throw PeerError(reason);
  }
  ControlMessage message = std::move(inboxes_[index].front());
  inboxes_[index].pop_front();
  return message;
}

std::vector<std::string> ControlChannel::all_gather(const std::string& text) {
  std::vector<std::string> texts(size());
  if (rank_ != 0) {
    send(0, Mailbox::setup, text);
    for (std::string& each : texts) each = receive(Mailbox::setup).bytes;
    return texts;
  }
  texts[0] = text;
  for (int i = 1; i < size(); ++i) {
    ControlMessage message = receive(Mailbox::setup);
    texts[message.sender] = std::move(message.bytes);
  }
  for (int peer = 1; peer < size(); ++peer) {
    for (const std::string& each : texts) send(peer, Mailbox::setup, each);
  }
  return texts;
}

void ControlChannel::ask_to_stop(Stop stop) {
  for (Stop known = stop_; known < stop;) {
    if (!stop_.compare_exchange_weak(known, stop)) continue;
    signal_partners(Signal::stop, {static_cast<char>(stop)});
    return;
  }
}

void ControlChannel::fail(const std::string& reason) {
  {
    const std::lock_guard lock(mutex_);
    if (failed_) return;
    failure_ = reason;
    failed_ = true;
  }
  signal_partners(Signal::failure, reason);
  for (std::condition_variable& arrived : arrived_) arrived.notify_all();
}

void ControlChannel::check() const {
  if (!failed_) return;
  const std::lock_guard lock(mutex_);
  throw PeerError(failure_);
}

void ControlChannel::wait_until(const std::function<bool()>& done) const {
  poll_until([&] {
    if (done()) return true;
    check();
    return false;
  });
}

void ControlChannel::deliver(ControlMessage message) {
  const auto kind = static_cast<uint8_t>(message.bytes.back());
  message.bytes.pop_back();
  if (kind >= inboxes_.size()) {
    take_signal(static_cast<Signal>(kind), message);
    return;
  }
  {
    const std::lock_guard lock(mutex_);
    inboxes_[kind].push_back(std::move(message));
  }
  arrived_[kind].notify_one();
}

void ControlChannel::take_signal(Signal signal, const ControlMessage& message) {
  switch (signal) {
    case Signal::heartbeat:
      watchdog_.note(message.sender, static_cast<Activity>(message.bytes.at(0)));
      return;
    case Signal::failure:
      fail(message.bytes);
      return;
    case Signal::stop:
      ask_to_stop(static_cast<Stop>(message.bytes.at(0)));
      return;
    case Signal::goodbye:
      break;
  }
  watchdog_.excuse(message.sender);
  ++num_left_;
  const std::lock_guard lock(mutex_);
  first_to_leave_ = first_to_leave_.value_or(message.sender);
  for (std::condition_variable& arrived : arrived_) arrived.notify_all();
}

bool ControlChannel::may_close(Clock::duration closing_for) const {
  if (failed_ && (closing_for > kLastWords || stop_ == Stop::at_once)) return true;
  return num_left_ == partners_.size() &&
         (!transport_->is_sending() || closing_for > peer_timeout_);
}

void ControlChannel::run() try {
  std::optional<Clock::time_point> last_beat;
  std::optional<Clock::time_point> closed_at;
  while (true) {
    std::unique_lock lock(mutex_);
    auto outgoing = std::exchange(outbox_, {});
    if (closing_ && !closed_at) closed_at = Clock::now();
    lock.unlock();
    for (auto& [peer, bytes] : outgoing) transport_->send(peer, std::move(bytes));
    while (std::optional<ControlMessage> message = transport_->poll()) {
      watchdog_.hear(message->sender, Clock::now());
      deliver(*std::move(message));
    }
    if (stop_ == Stop::at_once) watchdog_.hurry(Clock::now());
    if (const auto reason = watchdog_.verdict(Clock::now())) fail(*reason);

    if (closed_at) {
      if (may_close(Clock::now() - *closed_at)) return;
    } else if (!last_beat || Clock::now() - *last_beat >= watchdog_.beat()) {
      last_beat = Clock::now();
      const Activity activity = pulse_.sample();
      watchdog_.note(rank_, activity);
      signal_partners(Signal::heartbeat, {static_cast<char>(activity)});
    }
    transport_->wait(closed_at ? Seconds(0.01) : watchdog_.beat());
  }
} catch (const std::exception& error) {
  fail(error.what());
}

}  // namespace sfi
