package corpus

import (
	"strings"
	"testing"

	"github.com/requant-project/requant/job"
)

func TestShapesOfCSV(t *testing.T) {
	const clean = "id,text\n1,\"a,\"\"b\"\"\nc\"\n2,d\"e\n"
	for name, content := range map[string]string{
		"clean.csv":       clean,
		"windows.csv":     "\uFEFF" + strings.ReplaceAll(clean, "\n", "\r\n"),
		"spaces.csv":      strings.ReplaceAll(strings.ReplaceAll(clean, ",", ", "), "a, ", "a,"),
		"packed.csv.gz":   gzipped(clean),
		"title.csv":       "My data,\n\n" + clean,
		"semicolons.csv":  "sep=;\nurl; Text \nu;\"a,\"\"b\"\"\nc\"\n;\nu;NA\nu\nu;d\"e;;",
		"tabs.tsv":        "text\tid\n\"a,\"\"b\"\"\nc\"\t1\nd\"e\t2",
		"guessed.csv":     ",poem\n0,\"a,\"\"b\"\"\nc\"\n1,d\"e\n",
		"completions.csv": "prompt,completion\n\"a,\"\"b\"\"\",\"\nc\"\n\"d\"\"\",e\n",
	} {
		windows, _, err := calibrate(t, map[string]string{name: content}, name, 1, 99)
		if got := spell(windows); got != "^a,\"b\"\nc\n\nd\"e" {
			t.Errorf("%s: got %q, %v", name, got, err)
		}
	}
}

func TestRefusesCSV(t *testing.T) {
	for cause, content := range map[string]string{
		"row 3: it has 3 cells under a header of 2": "id,text\n1,a\n2,b,c\n",
		"row 2: a quoted cell is not closed":        "text\n\"a\nb\n",
		"row 2: not UTF-8":                          "text\ncaf\xe9\n",
		`columns ["title" "poem"]`:                  "title,poem\na,b\nc,code\n",
	} {
		_, _, err := calibrate(t, map[string]string{"a.csv": content}, "a.csv", 1, 99)
		if !job.IsRefusal(err) || !strings.Contains(err.Error(), cause) {
			t.Errorf("want a refusal with %q, got %v", cause, err)
		}
	}
}

func TestAFolderIsReadAsCSVOnlyWithoutOtherData(t *testing.T) {
	files := map[string]string{"a.csv": "text\nab"}
	for _, want := range []string{"^ab", "^cd"} {
		if windows, _, err := calibrate(t, files, "", 1, 99); spell(windows) != want {
			t.Errorf("got %q, %v", spell(windows), err)
		}
		files["b.txt"] = "cd"
	}
}
