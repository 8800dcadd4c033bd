package loading

import (
	"fmt"
	"slices"
	"strings"
	"sync"
)

// checkSkipLists gives the faults of the first loader that would build other modules than the weights need.
func checkSkipLists(method string, config *settings, layers []*layer) (found Findings) {
	if !slices.ContainsFunc(layers, (*layer).isPacked) {
		return found // the gate reports a quantization_config over dense weights
	}
	for _, loader := range loadersOf(method, config) {
		faults := loader.check(layers)
		if len(faults) > 0 && loader.fallback != nil {
			loader.paths = loader.fallback
			if len(loader.check(layers)) == 0 {
				found.Notes = append(found.Notes, "The candidate lists modules by their stored names, "+
					"which vLLM matches and transformers does not: "+faults[0]+".")
				continue
			}
		}
		if len(faults) > 0 {
			return Findings{Faults: faults}
		}
	}
	return found
}

// check names the first layer that is quantized but skipped, and the first that is dense but not skipped.
func (r loader) check(layers []*layer) (faults []string) {
	var skipped, unlisted []string
	isRenamed := sync.OnceValue(func() bool { return r.namesOtherModules(layers) })
	// isSure says that no entry can cover a layer under a path that we do not know.
	isSure := func(l *layer) bool { return r.needsListed != nil && (l.isPathSure || !isRenamed()) }
	for _, l := range layers {
		paths := r.paths(l)
		if len(paths) == 0 {
			continue
		}
		switch why, isExplicit := r.whyDense(l, paths); {
		case l.isPacked() && why != "" && (isExplicit || l.kind != expert && isSure(l)):
			skipped = append(skipped, fmt.Sprintf("%s is quantized, but %s would look for a dense weight, because %s",
				l.path, r.name, why))
		case !l.isPacked() && why == "" && r.needsListed != nil && r.needsListed(l) && isSure(l):
			unlisted = append(unlisted, fmt.Sprintf("%s is dense, but %s would look for a quantized weight, because %s",
				l.path, r.name, r.whyQuantized(l)))
		}
	}
	for _, list := range r.lists {
		if list.err != nil && r.needsListed != nil {
			return []string{"quantization_config: " + list.err.Error()}
		}
	}
	for _, found := range [][]string{skipped, unlisted} {
		if len(found) == 1 {
			faults = append(faults, found[0])
		} else if len(found) > 1 {
			faults = append(faults, fmt.Sprintf("%s (%d layers in all)", found[0], len(found)))
		}
	}
	return faults
}

// whyDense returns "" if the loader builds a layer as quantized. isExplicit says that it is not for lack of an entry.
func (r loader) whyDense(l *layer, paths []string) (why string, isExplicit bool) {
	if l.kind == head && r.keepsHead {
		return "quantization_config does not ask it to quantize the head", true
	}
	for _, list := range r.lists {
		switch entry, found := list.matchAny(paths); {
		case found && !list.selects:
			return fmt.Sprintf("%s in quantization_config has %q", list.key, entry), true
		case !found && list.selects:
			return "it is not in " + list.key, false
		}
	}
	return "", false
}

func (r loader) whyQuantized(l *layer) string {
	module := l.path
	switch {
	case r.name == transformers:
		module = l.inTransformers[0]
	case l.kind == expert:
		module = l.fused
	}
	return fmt.Sprintf("no entry of %s in quantization_config covers its module, %s", r.lists[0].key, module)
}

// namesOtherModules reports whether some entry matches no layer, and so may name one by a path that we do not know.
func (r loader) namesOtherModules(layers []*layer) bool {
	for _, list := range r.lists {
		used := map[string]bool{}
		for _, l := range layers {
			for _, path := range slices.Concat(r.paths(l), inVLLM(l)) {
				for _, spelling := range []string{path, strings.TrimPrefix(path, "model.")} {
					entry, _ := list.match(spelling)
					used[entry] = true
				}
			}
		}
		for entry := range list.literals {
			if !used[entry] && !headName.MatchString(entry) {
				return true
			}
		}
	}
	return false
}
