package simd

func (Level) widenBF16(dst []float32, src []byte) int { return 0 }

func (Level) widenF16(dst []float32, src []byte) int { return 0 }

func (Level) narrowBF16(dst []byte, src []float32) int { return 0 }

func (Level) narrowF16(dst []byte, src []float32) int { return 0 }

func (Level) roundValues(values []float32, rounding int) int { return 0 }

func (Level) skipBelow(values []float32, limit float32) int { return 0 }

func (Level) distance(totals *[3]float64, a, b []float32) int { return 0 }

func (Level) blockPeaks(peaks, a []float32, size int) int { return 0 }

func (Level) blockErrors(peaks, a, b []float32, size int) int { return 0 }

func (Level) skipBounded(peaks, scales, errors []float32, relative, absolute, step float32) int { return 0 }

func (Level) scaleEach(values, scales []float32) int { return 0 }

func (Level) scaleRuns(values, scales []float32, run int) int { return 0 }

func (Level) decodeFP8(dst []float32, codes []byte, scales []float32, run, format, rounding int) int { return 0 }

func (Level) decodeNibbles(dst []float32, codes []byte, codebook *[16]float32, scales []float32, size, rounding int) int { return 0 }

func (Level) encodeNibbles(codes []byte, values, peaks []float32, floor float32, boundaries *[16]float32) int { return 0 }

func (Level) decodeBytes(dst []float32, codes []byte, codebook *[256]float32, scale, offset float32) int { return 0 }
