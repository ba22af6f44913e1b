#include "agent/wire.hpp"
#include "json/json.hpp"
#include "support/bytes.hpp"
#include "uffd/handshake.hpp"

namespace vmfork::test {
namespace {

using json::Status;
using Kind = json::Value::Kind;

constexpr std::string_view kJsonLetters = "[]{}\",:\\u0123456789-+.eE truefalsn";
constexpr std::string_view kDocument =
    R"({"a": [0, -1.5e+3, true, false, null, {}], "b\n": "\u00e9\"\\", "c": {"d": [[]]}})";

// The text ends where its allocation does, so that ASan sees a read beyond it.
Status statusOf(std::string_view text) {
  const std::vector<char> exact(text.begin(), text.end());
  return json::parse({exact.data(), exact.size()}).status;
}

TEST(Json, ReadsEveryKind) {
  const json::Parsed parsed = json::parse(kDocument);
  ASSERT_EQ(parsed.status, Status::Complete);
  std::vector<std::pair<Kind, std::string>> items;
  for (const json::Value& item : parsed.value.find("a")->items) items.emplace_back(item.kind, item.text);
  const decltype(items) expected{{Kind::Number, "0"},      {Kind::Number, "-1.5e+3"}, {Kind::Boolean, "true"},
                                 {Kind::Boolean, "false"}, {Kind::Null, "null"},      {Kind::Object, ""}};
  EXPECT_EQ(items, expected);
  EXPECT_EQ(parsed.value.find("b\n")->text, "é\"\\");
  EXPECT_EQ(parsed.value.find("d"), nullptr);
  EXPECT_EQ(parsed.value.find("a")->find(""), nullptr);
}

TEST(Json, DecodesEscapesAsUtf8) {
  EXPECT_EQ(json::parse(R"("\/\b\f\r\t\u007f\u0080\u07FF\u0800\u20ac")").value.text,
            "/\b\f\r\t\x7f\u0080\u07FF\u0800€");
  EXPECT_EQ(json::parse(R"("a\u0000b")").value.text, std::string("a\0b", 3));
}

TEST(Json, GivesOnlyExactUnsignedNumbers) {
  EXPECT_EQ(json::parse("18446744073709551615").value.asUnsigned(), UINT64_MAX);
  for (const char* text : {"18446744073709551616", "-1", "1.0", "1e3", "\"1\"", "true", "[1]"}) {
    EXPECT_EQ(json::parse(text).value.asUnsigned(), std::nullopt) << text;
  }
}

TEST(Json, RefusesWhatNoMoreBytesCouldMend) {
  for (const char* text :
       {"]",    "[1,]", "[,",   "[1 2",   "{1",          R"({"a" 1)", R"({"a":1,})", "[}",
        "{} x", "trux", "\"\n", R"("\x)", R"("\u12g4")", R"("\u1")",  "[+1]",        "[01]",
        "[1.]", "[.5]", "[1e]", "[--1]",  "[e]",         "[1-2]"}) {
    EXPECT_EQ(statusOf(text), Status::Malformed) << text;
  }
}

TEST(Json, WaitsAtEveryCutOfADocument) {
  for (size_t length = 0; length < kDocument.size(); ++length) {
    EXPECT_EQ(statusOf(kDocument.substr(0, length)), Status::Incomplete) << kDocument.substr(0, length);
  }
}

TEST(Json, BoundsItsDepth) {
  EXPECT_EQ(statusOf(std::string(16, '[') + std::string(16, ']')), Status::Complete);
  EXPECT_EQ(statusOf(std::string(1'000'000, '[')), Status::Malformed);
}

TEST(Json, FuzzedTextThatIsRefusedStaysRefusedAsMoreArrives) {
  Random random(seedOf(1));
  std::map<Status, int> seen;
  for (int round = 0; round < 5000; ++round) {
    const std::string text = random.mutate(std::string(kDocument), kJsonLetters);
    const Status whole = statusOf(text);
    const Status start = statusOf(text.substr(0, random.below(text.size())));
    ASSERT_TRUE(start != Status::Malformed || whole == Status::Malformed) << text;
    ++seen[whole];
  }
  EXPECT_EQ(seen.size(), 3U);
}

std::string region(uint64_t address, uint64_t size, uint64_t offset, const std::string& more = "") {
  return R"({"base_host_virt_addr":)" + std::to_string(address) + R"(,"size":)" + std::to_string(size) +
         R"(,"offset":)" + std::to_string(offset) + more + "}";
}

constexpr uint32_t kServedPages = 48;
constexpr uint64_t kLow = 0x7F00'0000'0000;
constexpr uint64_t kHigh = 0x7E00'0000'0000;

std::string twoRegions() {
  return "[" + region(kHigh, bytesIn(16), bytesIn(32), R"(,"page_size_kib":4096)") + "," +
         region(kLow, bytesIn(32), 0, R"(,"page_size":4096)") + "]";
}

TEST(HandshakeText, MapsAddressesToPagesAcrossRegions) {
  const Layout layout = parseLayout(twoRegions(), kServedPages).value();
  EXPECT_EQ(layout.pageAt(kLow), 0U);
  EXPECT_EQ(layout.pageAt(kLow + bytesIn(32) - 1), 31U);
  EXPECT_EQ(layout.pageAt(kHigh), 32U);
  EXPECT_EQ(layout.addressesOf({47, 1}).start, kHigh + bytesIn(15));
  for (const Address outside : {kLow - 1, kLow + bytesIn(32), kHigh + bytesIn(16), Address{0}, UINT64_MAX}) {
    EXPECT_EQ(layout.pageAt(outside), std::nullopt) << outside;
  }
}

TEST(HandshakeText, WaitsAtEveryCut) {
  const std::string text = twoRegions();
  for (size_t length = 0; length < text.size(); ++length) {
    EXPECT_FALSE(parseLayout(text.substr(0, length), kServedPages)) << length;
  }
}

TEST(HandshakeText, NamesWhatIsWrong) {
  const uint64_t all = bytesIn(kServedPages);
  const std::pair<std::string, std::string> cases[] = {
      {"nonsense", "HANDSHAKE_FAILED"},
      {R"({"size":4096})", "HANDSHAKE_FAILED"},
      {region(kLow + 1, all, 0), "HANDSHAKE_FAILED"},
      {region(kLow, 0, 0), "HANDSHAKE_FAILED"},
      {region(UINT64_MAX - 4095, all, 0), "HANDSHAKE_FAILED"},
      {region(kLow, all + bytesIn(uint64_t{1} << 32), 0), "HANDSHAKE_FAILED"},
      {region(kLow, all, bytesIn(uint64_t{1} << 32)), "HANDSHAKE_FAILED"},
      {region(kLow, bytesIn(32), 0) + "," + region(kHigh, bytesIn(16), bytesIn(16)), "HANDSHAKE_FAILED"},
      {region(kLow, bytesIn(16), 0) + "," + region(kHigh, bytesIn(32), bytesIn(32)), "HANDSHAKE_FAILED"},
      {region(kLow, all, 0, R"(,"page_size":2097152)"), "UNSUPPORTED"},
      {region(kLow, all - kPageBytes, 0), "INVALID_FILE"},
      {"", "INVALID_FILE"},
  };
  for (const auto& entry : cases) {
    EXPECT_EQ(codeOf([&] { parseLayout("[" + entry.first + "]", kServedPages); }), entry.second)
        << entry.first;
  }
}

TEST(HandshakeText, FuzzedTextIsRefusedOrCoversTheImageExactly) {
  Random random(seedOf(2));
  int accepted = 0;
  for (int round = 0; round < 5000; ++round) {
    const std::string text = random.mutate(twoRegions(), kJsonLetters);
    std::optional<Layout> layout;
    codeOf([&] { layout = parseLayout(text, kServedPages); });
    if (!layout) continue;
    ++accepted;
    PageNumber next = 0;
    for (const Layout::Region& part : layout->regions()) {
      ASSERT_EQ(part.pages.first, next) << text;
      ASSERT_EQ(part.start % kPageBytes, 0U) << text;
      next = part.pages.end();
    }
    ASSERT_EQ(next, kServedPages) << text;
  }
  EXPECT_GT(accepted, 0);
}

TEST(AgentFrames, CarryAnyTextAndWaitUntilWhole) {
  Random random(seedOf(3));
  for (uint64_t id = 0; id < 200; ++id) {
    const Bytes noise = random.bytes(1 + random.below(200));
    const std::string text(reinterpret_cast<const char*>(noise.data()), noise.size());
    const std::string frame = agent::encodeFrame(id, {agent::Fields().text("text", text), text});
    std::string_view rest = std::string_view(frame).substr(0, random.below(frame.size()));
    ASSERT_FALSE(agent::takeFrame(rest));
    rest = frame;
    const agent::Request request = agent::takeFrame(rest).value();
    ASSERT_EQ(request.number("id"), id);
    ASSERT_EQ(request.header.find("text")->text, text);
    ASSERT_EQ(request.body, text);
    ASSERT_EQ(rest, "");
  }
}

TEST(AgentFrames, FuzzedFramesFailOnlyAsProtocolErrors) {
  Random random(seedOf(4));
  const auto fields = agent::Fields().texts("argv", {"a", "b"}).object("env", agent::Fields().text("A", "1"));
  const std::string frame = agent::encodeFrame(7, {fields, "body"});
  std::map<std::string, int> codes;
  for (int round = 0; round < 5000; ++round) {
    const std::string text = random.mutate(frame, kJsonLetters);
    const std::vector<char> exact(text.begin(), text.end());
    std::string_view rest(exact.data(), exact.size());
    ++codes[codeOf([&] {
      const auto request = agent::takeFrame(rest);
      if (!request) return;
      request->number("id");
      request->texts("argv");
      request->variables("env");
    })];
  }
  EXPECT_GT(codes["none"], 0);
  EXPECT_GT(codes["GUEST_PROTOCOL"], 0);
  EXPECT_EQ(codes.size(), 2U);
}

}  // namespace
}  // namespace vmfork::test
