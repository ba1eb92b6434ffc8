// A thin owner of SQLite's handles. Failures throw InputError, with the code "storage_full" or
// "storage_failed". One thread at a time may use a database.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <variant>

struct sqlite3;
struct sqlite3_stmt;

namespace sfi {

class Database {
 public:
  using Parameter =
      std::variant<std::nullptr_t, int64_t, std::string_view, std::span<const std::byte>>;

  // A row is valid only during the callback that gets it. NULL reads as 0, or as empty.
  class Row {
   public:
    explicit Row(sqlite3_stmt* statement) : statement_(statement) {}
    int64_t integer(int column) const;
    std::string_view bytes(int column) const;
    std::string text(int column) const { return std::string(bytes(column)); }

   private:
    sqlite3_stmt* statement_;
  };

  explicit Database(const std::filesystem::path& path);

  // Runs any number of statements, without parameters.
  void run_script(const char* sql);
  void run(const char* sql, std::initializer_list<Parameter> parameters = {},
           const std::function<void(const Row&)>& on_row = nullptr);
  // Both run a query, and return the first column of its last row.
  int64_t integer(const char* sql, std::initializer_list<Parameter> parameters = {});
  std::string text(const char* sql, std::initializer_list<Parameter> parameters);
  // Runs `body` atomically, and commits its changes to the disk before returning.
  void transaction(const std::function<void()>& body);

 private:
  void check(int status) const;

  std::filesystem::path path_;
  std::unique_ptr<sqlite3, int (*)(sqlite3*)> handle_;
};

}  // namespace sfi
