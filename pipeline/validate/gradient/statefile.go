package gradient

import (
	"errors"
	"fmt"
	"os"

	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

// stateFile holds one hidden state for each block in a temporary file, so that memory does not grow with depth.
type stateFile struct {
	file   *os.File
	record []byte
}

// TempBytes is what a check of a window of so many tokens writes under TMPDIR: for each block, an input and a gradient.
func TempBytes(spec *model.Spec, tokens int) int64 {
	return 2 * int64(spec.Layers) * int64(min(tokens, MaxTokens)*spec.StateWidth()*tensor.F32.Size())
}

func newStateFile(elements int) (*stateFile, error) {
	file, err := os.CreateTemp("", "requant-gradient-*")
	if err != nil {
		return nil, tempFileError(err)
	}
	// Without a name, the file cannot outlive the process.
	if err := os.Remove(file.Name()); err != nil {
		return nil, tempFileError(errors.Join(err, file.Close()))
	}
	return &stateFile{file, make([]byte, elements*tensor.F32.Size())}, nil
}

func (s *stateFile) put(layer int, values []float32) error {
	quant.Fast.Narrow(s.record, values, tensor.F32)
	_, err := s.file.WriteAt(s.record, int64(layer)*int64(len(s.record)))
	return tempFileError(err)
}

func (s *stateFile) get(layer int) ([]float32, error) {
	if _, err := s.file.ReadAt(s.record, int64(layer)*int64(len(s.record))); err != nil {
		return nil, tempFileError(err)
	}
	values := make([]float32, len(s.record)/tensor.F32.Size())
	quant.Fast.Widen(values, s.record, tensor.F32)
	return values, nil
}

// close has nothing to report, since nothing in the file is wanted afterwards.
func (s *stateFile) close() { _ = s.file.Close() }

func tempFileError(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("the gradient check keeps hidden states in TMPDIR: %w", err)
}
