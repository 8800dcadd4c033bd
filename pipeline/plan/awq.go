package plan

import (
	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
)

func quantizeAWQ(*codec.Model, job.Encoding, map[string]bool) (*fates, error) {
	return nil, job.Refuse("this build cannot write AWQ")
}
