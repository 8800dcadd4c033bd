package ui

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/kballard/go-shellquote"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/source"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/storage/hub"
)

// request is a conversion or, if it names a candidate, a validation.
type request struct{ job.Request }

func readRequest(r *http.Request) (request, error) {
	data, err := io.ReadAll(r.Body)
	if err != nil {
		return request{}, err
	}
	return parseRequest(data)
}

func parseRequest(data []byte) (request, error) {
	var kind struct{ Candidate *string }
	_ = json.Unmarshal(data, &kind) // Decode says what is wrong
	parsed := request{&job.Convert{}}
	if kind.Candidate != nil {
		parsed = request{&job.Validate{}}
	}
	return parsed, job.Decode(data, parsed.Request)
}

// location is a field of a request that names files.
type location struct {
	job.Option
	name *string
}

func (r request) locations() (all []location) {
	for _, option := range slices.Concat(r.Arguments(), r.Options()) {
		if name, isText := option.Field.(*string); isText && option.IsPath && *name != "" {
			all = append(all, location{option, name})
		}
	}
	return all
}

// onHub reports whether a resolved location is a repository on the Hub.
func (l location) onHub() bool { return !filepath.IsAbs(*l.name) && !storage.IsURL(*l.name) }

// resolve makes a request's paths absolute, and refuses those outside --allow.
func (s *server) resolve(ctx context.Context, r request) (err error) {
	for _, l := range r.locations() {
		if s.Cluster {
			err = l.resolveForCluster()
		} else if err = l.resolveHere(); err == nil && !l.onHub() {
			err = s.allow(ctx, l)
		}
		if err != nil {
			return withField(l.Key(), err)
		}
	}
	return nil
}

// resolveHere reads a name as a shell in the server's working directory would.
func (l location) resolveHere() error {
	if below, found := strings.CutPrefix(*l.name, "~/"); found {
		home, err := os.UserHomeDir()
		*l.name = filepath.Join(home, below)
		return err
	}
	return source.MakeAbsolute(l.Option)
}

// resolveForCluster looks at no file, since the workers may have other ones.
func (l location) resolveForCluster() (err error) {
	if _, isRepo := hub.Parse(*l.name); isRepo && l.MayBeHub {
		return nil
	}
	if l.onHub() {
		return fmt.Errorf("%s is a relative path: give the full path as the workers see it, or an s3:// URL", *l.name)
	}
	*l.name, err = storage.Absolute(*l.name)
	return err
}

var errUnreadable = errors.New("it is outside the folders that this server may read (--allow)")

// mayRead reports whether the UI itself may open a path. Every such read must ask it first.
func (s *server) mayRead(path string) bool {
	return (!s.Cluster || s.Opener.Roots != nil) && s.Opener.Roots.Allow(path) == nil
}

// allow applies the rules of this server's own worker.
func (s *server) allow(ctx context.Context, l location) error {
	if l.MayBeHub {
		return s.Opener.Allow(ctx, *l.name)
	}
	return s.Opener.Roots.Allow(*l.name)
}

// nonDefaults returns, by JSON key, the arguments of a normalized request and its options that are not the default.
func (r request) nonDefaults() map[string]any {
	values := map[string]any{}
	for _, option := range slices.Concat(r.Arguments(), r.Options()) {
		if !option.IsDefault() {
			values[option.Key()] = option.Value()
		}
	}
	return values
}

// command returns the command line that submits a normalized request.
func (r request) command() string {
	words := []string{"requant", "validate"}
	if _, isConvert := r.Request.(*job.Convert); isConvert {
		words[1] = "convert"
	}
	for _, argument := range r.Arguments() {
		words = append(words, *argument.Field.(*string))
	}
	for _, option := range slices.DeleteFunc(r.Options(), job.Option.IsDefault) {
		words = append(words, flagWords("--"+option.Flag, option.Value())...)
	}
	return shellquote.Join(words...)
}

func flagWords(flag string, value any) (words []string) {
	switch value := value.(type) {
	case bool:
		if !value {
			flag += "=false"
		}
		return []string{flag}
	case []string:
		for _, each := range value {
			words = append(words, flag, each)
		}
		return words
	case job.ByteSize: // its String would round it
		return flagWords(flag, int64(value))
	}
	return []string{flag, fmt.Sprint(value)}
}
