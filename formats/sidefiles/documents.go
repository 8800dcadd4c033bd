package sidefiles

import (
	"maps"
	"net/url"
	"path"
	"regexp"
	"slices"
)

var (
	// cardLink finds the targets of Markdown's links and of HTML's src attributes.
	cardLink = regexp.MustCompile(
		`(?m)(?:\]\(|^\[[^\]]+\]:|\bsrc\s*=)\s*(?:<([^>]+)>|"([^"]+)"|'([^']+)'|([^\s)>]+))`)
	licenceLink = regexp.MustCompile(`(?m)^license_link:\s*["']?([^"'\r\n]+\.(?:md|txt|pdf|html))`)
)

// documents returns the licences, the model cards, and the pictures that those show.
func (f *Folder) documents() []string {
	found := fileSet{f, map[string]bool{}}
	found.addMatching(".", licenceFile.MatchString)
	for _, name := range f.List(".") {
		if !cardFile.MatchString(name) || !found.add(name) {
			continue
		}
		card := string(f.text(name))
		for _, link := range cardLink.FindAllStringSubmatch(card, -1) {
			target, err := url.Parse(link[1] + link[2] + link[3] + link[4])
			if err == nil && target.Host == "" && pictureFile.MatchString(target.Path) {
				found.add(path.Clean(target.Path))
			}
		}
		if link := licenceLink.FindStringSubmatch(card); link != nil {
			found.add(path.Clean(link[1]))
		}
	}
	return slices.Sorted(maps.Keys(found.paths))
}
