#include <future>

#include "support/fake-firecracker.hpp"

namespace vmfork::test {
namespace {

using namespace std::chrono_literals;
using Replies = std::vector<std::pair<int, std::string>>;

struct Parsed {
  Replies replies;
  std::string code;

  bool operator==(const Parsed&) const = default;
};

// Feeds the text in pieces of at most `longest` bytes.
Parsed parse(const std::string& text, Random& random, size_t longest) {
  Parsed parsed;
  parsed.code = codeOf([&] {
    std::string received;
    for (size_t at = 0; at < text.size();) {
      const size_t count = 1 + random.below(longest);
      received += text.substr(at, count);
      at += count;
      while (auto reply = takeReply(received)) parsed.replies.emplace_back(reply->status, reply->body);
    }
  });
  return parsed;
}

Parsed parse(const std::string& text) {
  Random random(1);
  return parse(text, random, UINT32_MAX);
}

TEST(ApiReplies, HeadersMayHaveAnyCaseAndABodyMayLookLikeAReply) {
  const std::string body = httpReply(400, "x");
  const std::string text =
      "HTTP/1.0 200 OK\r\nX-Content-Length: 1\r\ncOnTeNt-LeNgTh:" + std::to_string(body.size()) + "\r\n\r\n" +
      body;
  EXPECT_EQ(parse(text + httpReply(204)), (Parsed{{{200, body}, {204, ""}}, "none"}));
}

TEST(ApiReplies, WhatIsNotAFinalReplyOfModestSizeIsRefused) {
  const std::string head = "HTTP/1.1 200 \r\nContent-Length: ";
  for (const std::string& text : std::vector<std::string>{
           "SSH-2.0", "X", "HTTP/2 200\r\n\r\n", "HTTP/1.\r\n\r\n", "HTTP/1.1 OK\r\n\r\n", httpReply(0),
           httpReply(100), httpReply(600), head + "-1\r\n\r\n", head + "\r\n\r\n", head + "1048577\r\n\r\n",
           head + "18446744073709551616\r\n\r\n", head + std::string(1 << 20, ' ')}) {
    EXPECT_EQ(parse(text), (Parsed{{}, "FIRECRACKER_API"})) << text.substr(0, 60);
  }
}

TEST(ApiReplies, RandomOnesSurviveAnyCutsAndDamagedOnesReadTheSameHoweverTheyAreCut) {
  Random random(seedOf(1));
  std::map<std::string, int> outcomes;
  for (int round = 0; round < 5000; ++round) {
    Replies replies(1 + random.below(3));
    std::string text;
    for (auto& [status, body] : replies) {
      status = static_cast<int>(200 + random.below(400));
      body = random.oneIn(3) ? "" : random.mutate("{\"a\":\r\n\r\n1}", "HTP/1.\r\n");
      text += httpReply(status, body);
    }
    ASSERT_EQ(parse(text, random, 9), (Parsed{replies, "none"})) << text;

    text = random.mutate(text, "HTP/.0123456789 -:\r\n");
    const Parsed whole = parse(text);
    ASSERT_EQ(parse(text, random, 9), whole) << text;
    for (const auto& [status, body] : whole.replies) {
      ASSERT_TRUE(status >= 200 && status < 600 && text.find(body) != std::string::npos) << text;
    }
    ++outcomes[whole.code];
  }
  EXPECT_GT(outcomes["none"], 500);
  EXPECT_GT(outcomes["FIRECRACKER_API"], 500);
  EXPECT_EQ(outcomes.size(), 2U);
}

class Exchanges : public testing::Test {
 protected:
  std::future<Parsed> start(std::vector<std::string> requests, Clock::duration timeout = kPatience,
                            std::string undo = "") {
    return std::async(std::launch::async,
                      [this, requests = std::move(requests), timeout, undo = std::move(undo)] {
                        Parsed parsed;
                        parsed.code = codeOf([&] {
                          for (const ApiReply& reply : firecracker.api().exchange(requests, timeout, undo)) {
                            parsed.replies.emplace_back(reply.status, reply.body);
                          }
                        });
                        return parsed;
                      });
  }

  Scratch scratch;
  Cancelled isStopping = false;
  FakeFirecracker firecracker{scratch.newPath(), isStopping};
};

TEST_F(Exchanges, AllRequestsGoAtOnceAndARefusalIsJustAReply) {
  auto exchange = start({"a\n", "b\n"}, kPatience, "undo\n");
  EXPECT_EQ(firecracker.next(), "a");
  EXPECT_EQ(firecracker.next(), "b");
  firecracker.send(httpReply(400, "no") + httpReply(204));
  EXPECT_EQ(exchange.get(), (Parsed{{{400, "no"}, {204, ""}}, "none"}));
  EXPECT_TRUE(firecracker.isQuiet());
}

TEST_F(Exchanges, RequestsAndRepliesMayBeLargerThanTheSocketHolds) {
  const std::string large(300'000, 'x');
  auto exchange = start({"a\n", large + "\n"});
  firecracker.answer("a", 200, large);
  firecracker.answer(large);
  EXPECT_TRUE(exchange.get() == (Parsed{{{200, large}, {204, ""}}, "none"}));
}

TEST_F(Exchanges, ATimeOutSendsTheUndoAndItsLateRepliesGoToNobody) {
  EXPECT_EQ(start({"a\n"}, 10ms, "undo\n").get().code, "TIMEOUT");
  firecracker.answer("a", 400, "late");
  firecracker.answer("undo");
  auto exchange = start({"b\n"});
  firecracker.answer("b", 200, "mine");
  EXPECT_EQ(exchange.get(), (Parsed{{{200, "mine"}}, "none"}));
}

TEST_F(Exchanges, NothingPilesUpBehindAnUnansweredRequest) {
  EXPECT_EQ(start({"a\n"}, 10ms).get().code, "TIMEOUT");
  EXPECT_EQ(start({"b\n"}, 10ms, "undo\n").get().code, "TIMEOUT");
  EXPECT_EQ(firecracker.next(), "a");
  EXPECT_TRUE(firecracker.isQuiet());
}

TEST_F(Exchanges, AReplyThatIsThereCountsAfterTheDeadline) {
  firecracker.send(httpReply(204));
  EXPECT_EQ(start({"a\n"}, 0ms).get().code, "none");
}

TEST_F(Exchanges, APeerThatClosesFailsThisOneAndTheNext) {
  auto exchange = start({"a\n"}, kPatience, "undo\n");
  EXPECT_EQ(firecracker.next(), "a");
  firecracker.send(httpReply(200, "cut off").substr(0, 30));
  firecracker.exit();
  EXPECT_EQ(exchange.get().code, "FIRECRACKER_EXITED");
  EXPECT_EQ(start({"b\n"}).get().code, "FIRECRACKER_EXITED");
}

TEST_F(Exchanges, ShuttingDownEndsAWait) {
  auto exchange = start({"a\n"});
  EXPECT_EQ(firecracker.next(), "a");
  firecracker.api().shutDown();
  EXPECT_EQ(exchange.get().code, "FIRECRACKER_EXITED");
}

TEST_F(Exchanges, StoppingTheEngineEndsAWaitAndSendsTheUndo) {
  auto exchange = start({"a\n"}, kPatience, "undo\n");
  EXPECT_EQ(firecracker.next(), "a");
  isStopping = true;
  EXPECT_EQ(exchange.get().code, "ABORTED");
  EXPECT_EQ(firecracker.next(), "undo");
}

}  // namespace
}  // namespace vmfork::test
