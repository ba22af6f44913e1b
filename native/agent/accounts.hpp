#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

namespace vmfork::agent {

struct Account {
  std::string name;
  uid_t uid = 0;
  gid_t gid = 0;
  std::vector<gid_t> groups;
  std::string home = "/";
};

// /etc/passwd and /etc/group as they are now. A static executable cannot use the C library's look-ups.
class Accounts {
 public:
  explicit Accounts(const std::string& root);

  // Takes what a container image's USER takes: a name or number, then optionally ":" and a group.
  // An empty text stands for the agent's own user.
  Account find(const std::string& user) const;
  // These give the number if it has no name.
  std::string userName(uid_t uid) const;
  std::string groupName(gid_t gid) const;

 private:
  using Table = std::vector<std::vector<std::string>>;

  Table users_;
  Table groups_;
};

enum class Rights { OfAgent, OfAccount };

// While it lives, new files belong to the account.
class ActingAs {
 public:
  ActingAs(const Account& account, Rights rights);
  ActingAs(const ActingAs&) = delete;
  ActingAs& operator=(const ActingAs&) = delete;
  ~ActingAs();

 private:
  bool switched_;
};

}  // namespace vmfork::agent
