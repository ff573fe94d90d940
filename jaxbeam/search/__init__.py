"""One decoding loop, and the strategies that choose its tokens."""
