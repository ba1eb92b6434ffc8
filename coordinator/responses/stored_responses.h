#pragma once

#include "common/task_queue.h"
#include "coordinator/jobs/jobs.h"

namespace sfi {

// Responses in the job store. One in the background is a job, and any other is stored as a job that
// has ended. Any thread may call it except the engine's. Calls may throw InputError.
class StoredResponses {
 public:
  explicit StoredResponses(Jobs& jobs) : jobs_(jobs) {}

  // `items` is JSON text: the whole conversation that the response answers.
  void start_job(const Request& request, const std::string& items);
  // Whether a response that is not a job should be stored. Such responses leave half of the store
  // to jobs, since clients store them unasked.
  bool has_room(int64_t bytes);
  // Stores a complete answer on another thread, and then calls `then`. The engine's thread may call
  // this one.
  void keep(std::shared_ptr<const Answer> answer, std::shared_ptr<const std::string> items,
            std::function<void()> then);

  // Throws the same error for another tenant's response as for one that does not exist.
  void check_owner(const std::string& id, const Tenant& tenant);
  std::string describe(const std::string& id);
  // The items of the conversation up to the end of this response.
  Json conversation(const std::string& id);
  // The output item that an `item_reference` with this id stands for.
  Json item(const JsonField& id, const Tenant& tenant);

 private:
  Jobs& jobs_;
  TaskQueue writes_;
};

}  // namespace sfi
