#include "agent/accounts.hpp"

#include <grp.h>
#include <linux/securebits.h>
#include <sys/fsuid.h>
#include <sys/prctl.h>

#include <algorithm>
#include <charconv>

#include "agent/system.hpp"

namespace vmfork::agent {
namespace {

using Row = std::vector<std::string>;

constexpr size_t kName = 0;
constexpr size_t kId = 2;
constexpr size_t kPrimaryGroup = 3;
constexpr size_t kHome = 5;
constexpr size_t kMembers = 3;

// The largest value is no id: system calls take it as "leave unchanged".
std::optional<uint32_t> toId(const std::string& text) {
  uint32_t id = 0;
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, id);
  if (error != std::errc() || stop != end || id == UINT32_MAX) return std::nullopt;
  return id;
}

std::vector<Row> readTable(const std::string& path, size_t columns) {
  std::vector<Row> rows;
  for (std::string& line : split(readText(path).value_or(""), '\n')) {
    line.erase(line.find_last_not_of(" \t\r") + 1).erase(0, line.find_first_not_of(" \t"));
    Row row = split(line, ':');
    if (row.size() >= columns && toId(row[kId])) rows.push_back(std::move(row));
  }
  return rows;
}

const Row* findRow(const std::vector<Row>& rows, const std::string& nameOrId) {
  const size_t column = toId(nameOrId) ? kId : kName;
  const auto found = std::ranges::find_if(rows, [&](const Row& row) { return row[column] == nameOrId; });
  return found == rows.end() ? nullptr : &*found;
}

uint32_t requireId(const std::string& text, const std::string& kind, const std::string& file) {
  if (const auto id = toId(text)) return *id;
  throw Error("NOT_FOUND", "there is no " + kind + " " + text + ". Use one from " + file + ", or a number.");
}

std::string nameOf(const std::vector<Row>& rows, uint32_t id) {
  const Row* row = findRow(rows, std::to_string(id));
  return row ? (*row)[kName] : std::to_string(id);
}

}  // namespace

Accounts::Accounts(const std::string& root)
    : users_(readTable(root + "/etc/passwd", kHome + 1)),
      groups_(readTable(root + "/etc/group", kMembers + 1)) {
  // An image may have no such files at all.
  users_.push_back({"root", "x", "0", "0", "", "/"});
  groups_.push_back({"root", "x", "0", ""});
}

Account Accounts::find(const std::string& user) const {
  const Row parts = split(user.empty() ? std::to_string(geteuid()) : user, ':');
  const Row* row = findRow(users_, parts[0]);
  Account account;
  account.name = row ? (*row)[kName] : parts[0];
  account.uid = requireId(row ? (*row)[kId] : parts[0], "user", "/etc/passwd");
  if (row && (*row)[kHome].starts_with('/')) account.home = (*row)[kHome];

  if (parts.size() > 1 && !parts[1].empty()) {
    const Row* group = findRow(groups_, parts[1]);
    account.gid = requireId(group ? (*group)[kId] : parts[1], "group", "/etc/group");
    account.groups = {account.gid};
    return account;
  }
  // A container runtime gives an unlisted number root's group.
  account.gid = row ? requireId((*row)[kPrimaryGroup], "group", "/etc/group") : 0;
  if (user.empty()) account.gid = getegid();
  account.groups = {account.gid};
  for (const Row& group : groups_) {
    if (std::ranges::count(split(group[kMembers], ','), account.name) == 0) continue;
    account.groups.push_back(requireId(group[kId], "group", "/etc/group"));
  }
  return account;
}

std::string Accounts::userName(uid_t uid) const {
  return nameOf(users_, uid);
}

std::string Accounts::groupName(gid_t gid) const {
  return nameOf(groups_, gid);
}

ActingAs::ActingAs(const Account& account, Rights rights)
    : switched_(account.uid != geteuid() || (account.uid == 0 && account.gid != getegid())) {
  if (!switched_) return;
  if (geteuid() != 0) throw systemError("setfsuid", account.name, EPERM);
  if (rights == Rights::OfAgent) prctl(PR_SET_SECUREBITS, SECBIT_NO_SETUID_FIXUP);
  check(setgroups(account.groups.size(), account.groups.data()), "setgroups", account.name.c_str());
  setfsgid(account.gid);
  setfsuid(account.uid);
}

ActingAs::~ActingAs() {
  if (!switched_) return;
  setfsuid(geteuid());
  setfsgid(getegid());
  setgroups(0, nullptr);
  prctl(PR_SET_SECUREBITS, 0);
}

}  // namespace vmfork::agent
