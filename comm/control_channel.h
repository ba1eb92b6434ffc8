#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "comm/assembly.h"
#include "comm/transport.h"
#include "comm/watchdog.h"

namespace sfi {

enum class Mailbox : uint8_t { setup, worker, coordinator };

enum class Stop : uint8_t {
  none,
  drain,    // running requests may finish
  at_once,  // mpirun is about to kill every rank
};

// Carries messages between rank 0 and each other rank, on a background thread. That thread also
// sends heartbeats, so a busy rank is never taken for a lost one. Safe from any thread.
class ControlChannel {
 public:
  ControlChannel(Job& job, Seconds peer_timeout);
  ControlChannel(const ControlChannel&) = delete;
  ControlChannel& operator=(const ControlChannel&) = delete;
  // Waits for the ranks that this one talks to to finish too, unless the job has failed.
  ~ControlChannel();

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(hosts().size()); }
  const Hosts& hosts() const { return assembly_.hosts; }
  Seconds peer_timeout() const { return peer_timeout_; }

  // Either the sender or `peer` must be rank 0.
  void send(int peer, Mailbox mailbox, std::string bytes);
  // Waits for a message. Throws PeerError once the job has failed.
  ControlMessage receive(Mailbox mailbox);

  // Every rank calls it, and gets every rank's `text`.
  std::vector<std::string> all_gather(const std::string& text);
  const Assembly& assembly() const { return assembly_; }
  void agree(const std::function<void()>& step) const { assembly_.agree(step); }

  // Passes a request to stop to every rank. Rank 0 decides how to act on it.
  void ask_to_stop(Stop stop);
  Stop stop_asked() const { return stop_; }

  // Makes every wait on every rank throw PeerError with `reason`.
  void fail(const std::string& reason);
  // Throws PeerError if the job has failed.
  void check() const;
  bool has_failed() const { return failed_; }
  // Polls until `done` returns true, leaving the processor to others meanwhile.
  void wait_until(const std::function<bool()>& done) const;
  // The main thread records here what it is waiting for, and the heartbeats report it.
  Pulse& pulse() const { return pulse_; }

 private:
  enum class Signal : uint8_t { heartbeat = 3, failure, goodbye, stop };  // follows Mailbox

  void post(int peer, uint8_t kind, std::string bytes);
  void signal_partners(Signal signal, const std::string& text = {});
  void run();
  bool may_close(Clock::duration closing_for) const;
  void deliver(ControlMessage message);
  void take_signal(Signal signal, const ControlMessage& message);

  int rank_;
  Assembly assembly_;
  Seconds peer_timeout_;
  std::unique_ptr<ControlTransport> transport_;
  std::vector<int> partners_;
  mutable Pulse pulse_;
  std::atomic<Stop> stop_ = Stop::none;

  // Only the background thread uses these.
  Watchdog watchdog_;
  size_t num_left_ = 0;

  mutable std::mutex mutex_;
  std::array<std::condition_variable, 3> arrived_;
  std::array<std::deque<ControlMessage>, 3> inboxes_;
  std::deque<std::pair<int, std::string>> outbox_;
  std::optional<int> first_to_leave_;
  std::string failure_;
  std::atomic<bool> failed_ = false;
  bool closing_ = false;

  std::thread thread_;
};

}  // namespace sfi
