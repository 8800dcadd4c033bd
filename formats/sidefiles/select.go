package sidefiles

import (
	"cmp"
	"context"
	"encoding/json"
	"io/fs"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/kballard/go-shellquote"

	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/formats/internal/jsontext"
	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage"
)

// File is a file that an output gets a byte-equal copy of.
type File struct {
	// Path is relative to the folder, with slashes.
	Path string `json:"path"`
	Size int64  `json:"size"`
	// Mode holds the original's permissions, and is 0 in a store that has none.
	Mode fs.FileMode `json:"mode,omitempty"`
	// Optional marks a file that the model loads without, such as its model card.
	Optional bool `json:"optional,omitempty"`
	// Included marks a file that loaders need and that --include names as well.
	Included bool `json:"-"`
}

// Selection sorts everything in a model folder but the weights and the config. Both lists are in the order of a walk.
type Selection struct {
	Files []File
	// LeftOut has one entry for a folder from which nothing is copied.
	LeftOut []report.LeftOut
}

// searchDepth is how many levels of subfolders are searched for weights that the model may need.
const searchDepth = 3

// Select applies the allow-list and the user's patterns to a checkpoint's folder. It refuses a folder with
// a damaged file that loaders read, or with further weights whose purpose it cannot tell.
func Select(ctx context.Context, source *checkpoint.Checkpoint, choice job.FileChoice) (Selection, error) {
	s := &selector{choice: choice, matched: map[string]bool{}}
	if source.Dir != "" {
		s.Folder = NewFolder(ctx, source.Store, source.Dir)
		s.converted = append(source.WeightFiles(), checkpoint.ConfigName)
		s.loaderFiles, s.documents = s.LoaderFiles(), s.Folder.documents()
		s.walk(".")
		if s.err != nil {
			return Selection{}, s.err
		}
	}
	for flag, patterns := range map[string][]string{"include": choice.Include, "exclude": choice.Exclude} {
		for _, pattern := range patterns {
			if !s.matched[pattern] {
				return Selection{}, job.Refuse("--%s %q matches no side file of the source", flag, pattern)
			}
		}
	}
	if err := s.refuseUndecided(); err != nil {
		return Selection{}, err
	}
	if s.copies(AdapterConfigName) && !s.copies("adapter_model.safetensors") && !s.copies("adapter_model.bin") {
		return Selection{}, job.Refuse("%s would be copied without the adapter's weights, and the output would "+
			"not load: leave it out with --exclude %[1]s", AdapterConfigName)
	}
	return s.Selection, nil
}

func (s Selection) copies(relative string) bool {
	return slices.ContainsFunc(s.Files, func(file File) bool { return file.Path == relative })
}

type selector struct {
	*Folder
	Selection
	choice job.FileChoice
	// matched holds the patterns that have matched a file.
	matched map[string]bool

	converted, loaderFiles, documents []string
	// undecided lists the further weights, or their folders, that the user has to include or exclude.
	undecided []string
}

func (s *selector) walk(folder string) {
	for _, relative := range s.List(folder) {
		if entry, _ := s.Find(relative); entry.IsDir {
			s.visitFolder(relative)
		} else if !slices.Contains(s.converted, relative) {
			s.visitFile(relative)
		}
	}
	for _, relative := range s.notUTF8 {
		if path.Dir(relative) == folder {
			s.leaveOut(strconv.Quote(relative), reasonNotUTF8)
		}
	}
}

func (s *selector) leaveOut(relative, reason string) {
	s.LeftOut = append(s.LeftOut, report.LeftOut{Name: relative, Reason: reason, IsFile: true})
}

func (s *selector) visitFolder(folder string) {
	isInside := func(relative string) bool { return strings.HasPrefix(relative, folder+"/") }
	isWanted := slices.ContainsFunc(slices.Concat(s.loaderFiles, s.documents), isInside) ||
		slices.ContainsFunc(s.choice.Include, func(pattern string) bool { return matchesPrefix(pattern, folder) })
	reason := reasonByName(folder, true)
	if s.matches(s.choice.Exclude, folder) {
		reason, isWanted = reasonExcluded, false
	}
	copied, leftOut := len(s.Files), len(s.LeftOut)
	if isWanted || reason == "" && strings.Count(folder, "/") < searchDepth {
		s.walk(folder)
	}
	if len(s.Files) > copied || slices.ContainsFunc(s.converted, isInside) {
		return
	}
	s.LeftOut = s.LeftOut[:leftOut]
	s.leaveOut(folder+"/", cmp.Or(reason, reasonUnlisted))
}

func (s *selector) visitFile(relative string) {
	reason := reasonByName(relative, false)
	isIncluded := s.matches(s.choice.Include, relative)
	switch {
	case s.matches(s.choice.Exclude, relative):
		s.leaveOut(relative, reasonExcluded)
	case reason == reasonReport, reason == reasonMainWeights:
		s.leaveOut(relative, reason) // even if included, as it would contradict the output's own
	case slices.Contains(s.loaderFiles, relative), reason == "" && companionWeights.MatchString(relative):
		s.copyNeeded(relative)
	case adapterFile.MatchString(relative) && isIncluded:
		s.copyNeeded(relative)
	case isIncluded, slices.Contains(s.documents, relative):
		s.copyOptional(relative)
	case reason != "":
		s.leaveOut(relative, reason)
	case adapterFile.MatchString(relative), anyWeights.MatchString(relative) && !inKnownFolder(relative):
		s.addUndecided(relative)
	default:
		s.leaveOut(relative, reasonUnlisted)
	}
}

// inKnownFolder reports whether a file lies in a folder whose name says that it is no part of the model.
func inKnownFolder(relative string) bool {
	for folder := path.Dir(relative); folder != path.Dir(folder); folder = path.Dir(folder) {
		if reasonByName(folder, true) != "" {
			return true
		}
	}
	return false
}

func (s *selector) copyOptional(relative string) {
	file, reason := s.examine(relative)
	if reason != "" {
		s.leaveOut(relative, reason)
		return
	}
	file.Optional = true
	s.Files = append(s.Files, file)
}

// copyNeeded selects a file that the output cannot load without, and refuses the job if it is damaged.
func (s *selector) copyNeeded(relative string) {
	file, problem := s.examine(relative)
	if problem == "" {
		problem = s.damage(file)
	}
	if problem != "" {
		s.fail(job.Refuse("%s: %s; loaders read this file, so replace it, or leave it out with --exclude %s",
			s.Path(relative), problem, shellquote.Join(relative)))
	}
	file.Included = s.matches(s.choice.Include, relative)
	s.Files = append(s.Files, file)
}

// damage says what a failed download or an edit has left in a file's place, or returns "".
func (s *selector) damage(file File) string {
	const largestStub = 1 << 10
	isJSON := path.Ext(file.Path) == ".json"
	if !isJSON && (file.Size > largestStub || file.Size == 0 && !IsVocabulary(file.Path)) {
		return ""
	}
	text, err := storage.ReadText(s.ctx, s.store, s.Path(file.Path), maxTextBytes)
	switch {
	case job.IsRefusal(err):
		return strings.TrimPrefix(err.Error(), s.Path(file.Path)+": ")
	case err != nil:
		s.fail(err)
	case isJSON && !json.Valid(jsontext.Standard(text)):
		return "cut short or not valid JSON"
	}
	return ""
}

func (s *selector) addUndecided(relative string) {
	name, _, _ := strings.Cut(relative, "/")
	if !slices.Contains(s.undecided, name) {
		s.undecided = append(s.undecided, name)
	}
}

func (s *selector) refuseUndecided() error {
	if len(s.undecided) == 0 {
		return nil
	}
	flags := func(flag string) string {
		var words []string
		for _, name := range s.undecided {
			words = append(words, flag, globEscaper.Replace(name))
		}
		return shellquote.Join(words...)
	}
	what := "further weights, which the model may need and requant cannot check"
	if slices.Contains(s.undecided, AdapterConfigName) {
		what = "a PEFT adapter, which loaders apply on top of the weights and requant cannot check"
	}
	return job.Refuse("%s holds %s: %s. Copy them as they are with %s, or leave them out with %s",
		s.dir, what, strings.Join(s.undecided, ", "), flags("--include"), flags("--exclude"))
}
