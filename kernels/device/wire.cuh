// How a band lies in a cell. A *band* is what one warp moves with one instruction, and takes 512 bytes.

constexpr u32 kWireBand = 512;

// Plain bytes. The receiver waits for the sender's progress, which a fence precedes.
struct Simple {
  static constexpr bool kFlagged = false, kFlagsWrap = false, kNeedsWholeLines = false;
  // The data of one lane and of one band, and the loads of a lane that fit its registers.
  static constexpr u32 kPack = 16, kBand = 512, kLoadsInFlight = 16;
  // Where in the band's data a lane's pack starts, and where the data that travels with it starts.
  static OX_INLINE u32 data_offset(u32 lane) { return lane * 16; }
  static OX_INLINE u32 guard_offset(u32 lane) { return lane * 16; }
  // The flag of a slice, given the count of those before it and the call hash.
  static OX_INLINE u64 flag(u64, u64) { return 0; }
  static OX_INLINE Word128 encode(Word128 data, u64, u32) { return data; }
  static OX_INLINE Word128 decode(Word128 word) { return word; }
  static OX_INLINE bool holds_flag(u32) { return false; }
  // Zero if the word has this flag.
  static OX_INLINE u32 wrong_flag(Word128, u64) { return 0; }
};

// Flagged words.
struct LL {
  static constexpr bool kFlagged = true, kFlagsWrap = true, kNeedsWholeLines = false;
  static constexpr u32 kPack = 8, kBand = 256, kLoadsInFlight = 8;
  static OX_INLINE u32 data_offset(u32 lane) { return lane * 8; }
  static OX_INLINE u32 guard_offset(u32 lane) { return lane * 8; }
  static OX_INLINE u64 flag(u64 count, u64 call_hash) { return flags_of(count, call_hash); }
  static OX_INLINE Word128 encode(Word128 data, u64 flag, u32) { return flagged(data.low, flag); }
  static OX_INLINE Word128 decode(Word128 word) { return {unflagged(word), 0}; }
  static OX_INLINE bool holds_flag(u32) { return true; }
  static OX_INLINE u32 wrong_flag(Word128 word, u64 flag) { return wrong_flags(word, flag); }
};

// Lines of 128 bytes: seven lanes carry data and the eighth a flag, which keeps the data aligned.
// LL128 assumes that a line which one instruction stores, or loads, moves in one piece.
struct LL128 {
  static constexpr bool kFlagged = true, kFlagsWrap = false, kNeedsWholeLines = true;
  static constexpr u32 kPack = 16, kBand = 448, kLoadsInFlight = 8;
  static constexpr u32 kPastEverySlice = 1u << 30;
  static OX_INLINE u32 data_offset(u32 lane) { return holds_flag(lane) ? kPastEverySlice : (lane - lane / 8) * 16; }
  static OX_INLINE u32 guard_offset(u32 lane) { return lane / 8 * 112; }
  static OX_INLINE u64 flag(u64 count, u64 call_hash) { return count + call_hash; }
  static OX_INLINE Word128 encode(Word128 data, u64 flag, u32 lane) {
    return {holds_flag(lane) ? flag : data.low, data.high};
  }
  static OX_INLINE Word128 decode(Word128 word) { return word; }
  static OX_INLINE bool holds_flag(u32 lane) { return lane % 8 == 7; }
  static OX_INLINE u32 wrong_flag(Word128 word, u64 flag) { return u32(word.low ^ flag) | u32((word.low ^ flag) >> 32); }
};
